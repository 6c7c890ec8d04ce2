"""The primitives of secure aggregation. Every secret is a 16-byte seed, which is what Shamir's scheme here shares."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

SEED_BYTES = 16
_NONCE_BYTES = 12
_BLOCK_BYTES = 1 << 18  # a block takes all its masks while it is in the cache
_ZEROS = memoryview(bytes(_BLOCK_BYTES))


def new_seed() -> bytes:
    return secrets.token_bytes(SEED_BYTES)


def derive(secret: bytes, purpose: bytes) -> bytes:
    return HKDF(hashes.SHA256(), 32, None, b"fedloom " + purpose).derive(secret)


class KeyPair:
    """X25519."""

    def __init__(self, seed: bytes) -> None:
        self._private = X25519PrivateKey.from_private_bytes(derive(seed, b"key pair"))
        self.public = self._private.public_key().public_bytes_raw()

    def agree(self, public: bytes, purpose: bytes) -> bytes:
        """The key that the holder of `public` gets too. Raises ValueError if that is no usable key."""
        return derive(self._private.exchange(X25519PublicKey.from_public_bytes(public)), purpose)


def seal(key: bytes, content: bytes, context: bytes) -> bytes:
    nonce = secrets.token_bytes(_NONCE_BYTES)
    return nonce + AESGCM(key).encrypt(nonce, content, context)


def unseal(key: bytes, sealed: bytes, context: bytes) -> bytes:
    try:
        return AESGCM(key).decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context)
    except InvalidTag:
        raise ValueError("a sealed share was altered") from None


def split(seed: bytes, threshold: int, count: int) -> list[bytes]:
    return [share for _, share in Shamir.split(threshold, count, seed, False)]


def combine(shares: Mapping[int, bytes]) -> bytes:
    """From exactly `threshold` shares, by their positions in what `split` returned."""
    return Shamir.combine([(position + 1, share) for position, share in shares.items()], False)


def apply_masks(lanes: Sequence[NDArray[Any]], added: Sequence[bytes], taken: Sequence[bytes]) -> None:
    """Adds or subtracts each key's AES-CTR stream in place. The lanes are unsigned, so they wrap around."""
    streams = [
        (operation, Cipher(algorithms.AES(key[:SEED_BYTES]), modes.CTR(bytes(16))).encryptor())
        for operation, keys in ((np.add, added), (np.subtract, taken))
        for key in keys
    ]
    scratch = bytearray(_BLOCK_BYTES + 16)
    for lane in lanes:
        width = _BLOCK_BYTES // lane.itemsize
        for start in range(0, len(lane), width):
            block = lane[start : start + width]
            mask = np.frombuffer(scratch, lane.dtype.newbyteorder("<"), len(block))
            for operation, stream in streams:
                stream.update_into(_ZEROS[: block.nbytes], scratch)
                operation(block, mask, out=block)
