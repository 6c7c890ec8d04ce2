"""Products of a plain matrix with encrypted vectors, in packed BFV through Microsoft SEAL.

A vector is cut into chunks, and each ciphertext holds one chunk `repeats` times. A plaintext holds that chunk of as
many columns, so a product needs no rotation: whoever decrypts adds up each column's slots. All sums are exact up to
MOST_SUM, and wrong without a sign beyond it.
"""

import math
import secrets
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import seal
from numpy.typing import NDArray

SLOTS = 8192
MOST_SUM = 2**49 - 2**20
_PRIME_BITS = [60, 46, 46, 46, 20]  # 218 in all: SEAL's limit for 128-bit security
_PLAIN_BITS = 50
_KEPT_PLAINTEXTS = 1400  # of 256 KB each

Integers = NDArray[np.int64]
Ciphertexts = list[bytes]


class _Scheme:
    def __init__(self) -> None:
        parameters = seal.EncryptionParameters(seal.scheme_type.bfv)
        parameters.set_poly_modulus_degree(SLOTS)
        parameters.set_coeff_modulus(seal.CoeffModulus.Create(SLOTS, _PRIME_BITS))
        parameters.set_plain_modulus(seal.PlainModulus.Batching(SLOTS, _PLAIN_BITS))
        self.context = seal.SEALContext(parameters, True, seal.sec_level_type.tc128)
        self.modulus: int = parameters.plain_modulus().value()
        self.encoder, self.evaluator = seal.BatchEncoder(self.context), seal.Evaluator(self.context)

    def centred(self, values: NDArray[Any]) -> Integers:
        return (values + self.modulus // 2) % self.modulus - self.modulus // 2

    def uniform(self, count: int) -> Integers:
        while True:  # the modulus is so near to a power of two that a draw is hardly ever repeated
            values = np.frombuffer(secrets.token_bytes(8 * count), np.int64) & (2**_PLAIN_BITS - 1)
            if values.max() < self.modulus:
                return self.centred(values)


_scheme = cache(_Scheme)


def best_repeats(rows: int, columns: int) -> int:
    """More repeats mean more ciphertexts for the vector, and fewer for the products."""

    def cost(repeats: int) -> float:
        chunks, replies = _chunks(rows, repeats), math.ceil(columns / repeats)
        return 10 * chunks + 7 * replies + chunks * replies / 3

    return min((2**power for power in range(SLOTS.bit_length() - 3)), key=cost)


class SecretKey:
    def __init__(self) -> None:
        generator = seal.KeyGenerator(_scheme().context)
        self._decryptor = seal.Decryptor(_scheme().context, generator.secret_key())
        self.public: bytes = generator.create_public_key().to_string()

    def sums(self, products: Ciphertexts, repeats: int) -> Integers:
        """One for each column. The single slots, which are uniform, stay here."""
        scheme = _scheme()
        slots = (scheme.encoder.decode(self._decryptor.decrypt(_loaded(own))) for own in products)
        return scheme.centred(np.array([own.reshape(repeats, -1).sum(1) for own in slots], np.int64).ravel())


class PublicKey:
    def __init__(self, key: bytes) -> None:
        self._encryptor = seal.Encryptor(_scheme().context, _scheme().context.from_public_str(key))

    def encrypt(self, vector: Integers, repeats: int, plus: Sequence[Ciphertexts] = ()) -> Ciphertexts:
        """Others' vectors are added to a fresh encryption, so that none of them can take its own part away again."""
        width, encrypted = SLOTS // repeats, []
        for start, *others in zip(range(0, len(vector), width), *plus, strict=True):
            chunk = vector[start : start + width]
            total = self.fresh(np.tile(np.pad(chunk, (0, width - len(chunk))), repeats))
            for other in others:
                _scheme().evaluator.add_inplace(total, _loaded(other))
            encrypted.append(total.to_string())
        return encrypted

    def fresh(self, slots: Integers) -> Any:
        return self._encryptor.encrypt(_scheme().encoder.encode(slots))


class Matrix:
    def __init__(self, block: Callable[[slice, slice], NDArray[Any]], shape: Sequence[int], repeats: int) -> None:
        """`block` gives the whole numbers at those rows and columns."""
        self._block, self._columns, self._repeats, self._chunks = block, shape[1], repeats, _chunks(shape[0], repeats)
        self._kept: dict[tuple[int, int], Any] = {}

    def times(self, vector: Ciphertexts, key: PublicKey, is_hidden: bool) -> tuple[Ciphertexts, Integers]:
        """Each column's product with the vector, and its offset. Only with `is_hidden` are the offsets other than 0."""
        if len(vector) != self._chunks:
            raise ValueError("an encrypted vector has the wrong length")
        scheme, firsts = _scheme(), range(0, self._columns, self._repeats)
        evaluator, products = scheme.evaluator, []
        chunks = [evaluator.transform_to_ntt(_loaded(own)) for own in vector]
        offsets = scheme.uniform(len(firsts) * self._repeats + 1)[1:] * is_hidden
        for first in firsts:
            # A fresh encryption hides both polynomials. Dropping all primes but one rounds the matrix's noise away.
            total = key.fresh(_mask(offsets[first : first + self._repeats]))
            evaluator.transform_to_ntt_inplace(total)
            for index, chunk in enumerate(chunks):
                if (plaintext := self._plaintext(index, first)) is not None:
                    evaluator.add_inplace(total, evaluator.multiply_plain(chunk, plaintext))
            evaluator.transform_from_ntt_inplace(total)
            evaluator.mod_switch_to_inplace(total, scheme.context.last_parms_id())
            products.append(total.to_string())
        return products, offsets[: self._columns]

    def _plaintext(self, chunk: int, first: int) -> Any:
        """None for zeros, by which SEAL refuses to multiply."""
        if (chunk, first) in self._kept:
            return self._kept[chunk, first]
        scheme, width = _scheme(), SLOTS // self._repeats
        block = self._block(slice(chunk * width, (chunk + 1) * width), slice(first, first + self._repeats))
        slots = np.zeros((self._repeats, width), np.int64)
        slots[: block.shape[1], : len(block)] = block.T
        plaintext = None
        if slots.any():
            plaintext = scheme.encoder.encode(slots.ravel())
            scheme.evaluator.transform_to_ntt_inplace(plaintext, scheme.context.first_parms_id())
        if len(self._kept) < _KEPT_PLAINTEXTS:
            self._kept[chunk, first] = plaintext
        return plaintext


def without_offsets(sums: Integers, offsets: Integers) -> Integers:
    return _scheme().centred(sums[: len(offsets)] - offsets)


def _mask(offsets: Integers) -> Integers:
    """Uniform slots, but for the sum of each column's."""
    slots = _scheme().uniform(SLOTS).reshape(len(offsets), -1)
    slots[:, 0] = _scheme().centred(offsets - slots[:, 1:].sum(1))
    return slots.ravel()


def _chunks(rows: int, repeats: int) -> int:
    return math.ceil(rows * repeats / SLOTS)


def _loaded(ciphertext: bytes) -> Any:
    try:
        return _scheme().context.from_cipher_str(ciphertext)
    except RuntimeError as error:
        raise ValueError(str(error)) from None
