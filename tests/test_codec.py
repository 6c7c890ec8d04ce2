import contextlib
import importlib
import pkgutil
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fedloom
from fedloom import Record, Weights, codec
from fedloom.messages import flatten


class Note(Record):
    about: object


def packed(message):
    return bytearray(b"".join(codec.encode(message)))


@st.composite
def tensors(draw):
    dtype = draw(st.sampled_from([torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float16, torch.float64]))
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    values = torch.randn(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99)))).mul(9).to(dtype)
    return values.mT if values.ndim > 1 and draw(st.booleans()) else values


messages = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary() | tensors(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.integers() | st.text(), inner, max_size=3)
        | st.builds(Note, inner)
    ),
)


@settings(max_examples=200)
@given(messages)
def test_any_message_arrives_unchanged(message):
    (sent, outline), (received, received_outline) = flatten(message), flatten(codec.decode(packed(message)))
    assert outline == received_outline
    for before, after in zip(sent, received, strict=True):
        assert type(before) is type(after)
        assert (
            before.dtype == after.dtype and torch.equal(before, after) if torch.is_tensor(before) else before == after
        )


def test_arrays_and_counters_keep_their_types():
    array, counter = codec.decode(packed((np.arange(6, dtype=">i4").reshape(2, 3).T, Counter(a=2))))
    assert array.tolist() == [[0, 3], [1, 4], [2, 5]]
    assert isinstance(counter, Counter) and counter == {"a": 2}


@settings(max_examples=400)
@given(st.data())
def test_damaged_bytes_decode_or_are_refused(data):
    content = packed({"w": Weights(torch.ones(9), torch.ones(2), torch.ones(1, dtype=torch.int64)), 1: [b"x", 2.5]})
    for _ in range(data.draw(st.integers(1, 4))):
        content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.sampled_from(b'09-[]{}",.e\xff'))
    with contextlib.suppress(codec.CodecError):
        assert codec.decode(content[: data.draw(st.integers(0, len(content)))]) is not NotImplemented


def test_a_message_that_is_cut_short_is_refused():
    with pytest.raises(codec.CodecError, match="cut short"):
        codec.decode(packed(torch.ones(100))[:-100])


def test_a_newer_format_is_refused():
    content = packed(1)
    content[3] += 1
    with pytest.raises(codec.CodecError, match="Upgrade"):
        codec.decode(content)


def test_only_records_can_be_named():
    with pytest.raises(codec.CodecError, match="no loaded code defines"):
        codec.decode(packed(Note(1)).replace(b"test_codec.Note", b"subprocess.call"))
    with pytest.raises(codec.CodecError, match="cannot hold a Linear"):
        codec.encode(torch.nn.Linear(1, 1))


def test_no_two_of_our_records_have_one_name():
    for module in pkgutil.walk_packages(fedloom.__path__, "fedloom."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)

    def kinds(base):
        return {kind for own in base.__subclasses__() for kind in (own, *kinds(own))}

    ours = [kind.type_name() for kind in kinds(fedloom.Record) if kind.__module__.startswith("fedloom.")]
    assert len(ours) > 50 and [name for name in ours if ours.count(name) > 1] == []
