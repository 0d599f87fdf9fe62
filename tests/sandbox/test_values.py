"""The values that pass between a solution and its tests."""

import collections
import contextlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megarl.sandbox.inside.values import decode, encode

KEYS = st.one_of(
    *(st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text(st.characters()), st.binary()),
    *(st.fractions(), st.decimals(allow_nan=False), st.complex_numbers(allow_nan=False), st.dates(), st.timedeltas()),
)
VALUES = st.recursive(
    KEYS,
    lambda inner: st.one_of(
        st.lists(inner), st.tuples(inner, inner), st.dictionaries(KEYS, inner), st.lists(inner).map(collections.deque)
    ),
    max_leaves=12,
)


def copied(value):
    return decode(encode(value, lambda _: 0), lambda _: "reference")


@given(VALUES | st.sets(st.integers(0, 7)) | st.frozensets(st.booleans()))
def test_a_plain_value_keeps_its_types(value):
    assert repr(copied(value)) == repr(value)


@pytest.mark.parametrize("base", [int, float, str, bytes, list, tuple, set, dict])
def test_a_subclass_loses_its_methods(base):
    always_equal = type("Equal", (base,), {"__eq__": lambda *_: True})
    assert type(copied(always_equal())) is base


def test_other_values():
    point = collections.namedtuple("Point", "x y")(1, 2)
    assert copied([point])[0].y == 2 and copied(-(7**9000)) == -(7**9000) and copied(object()) == "reference"
    assert copied(np.eye(2)).tolist() == [[1, 0], [0, 1]] and copied([np.int8(3), np.True_]) == [3, True]
    assert copied(collections.Counter("aab")).most_common(1) == [("a", 2)]


@pytest.mark.parametrize("name", ["os.getcwd", "builtins.open", "builtins.eval"])
def test_no_other_class_can_be_built(name):
    with contextlib.suppress(KeyError):
        pytest.fail(repr(decode(f"s{name.encode().hex()} s31 o2".encode(), lambda _: None)))
