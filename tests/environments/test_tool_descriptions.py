"""A tool's schema, made from its description, against Transformers' reading of the function itself."""

import enum
import pickle
import typing
from typing import Annotated, Any, Literal, Optional, Union

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL.Image import Image
from transformers.utils import get_json_schema
from transformers.utils.chat_template_utils import TypeHintParsingException

from megarl.compat.tool_descriptions import describe, schema_of
from megarl.errors import UsageError


class Size(enum.Enum):
    SMALL = "s"
    LARGE = 2


class Mine:
    pass


LEAVES = [int, float, str, bool, list, dict, tuple, Any, Literal["a", 1], Size, Image, torch.Tensor, Mine, set[int]]
LEAVES += [typing.List, Annotated[int, "note"], tuple[int, ...]]  # noqa: UP006
HINTS = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: st.tuples(inner, inner).flatmap(
        lambda pair: st.sampled_from([list[pair[0]], dict[str, pair[0]], tuple[pair], Union[pair], Optional[pair[0]]])  # noqa: UP007, UP045
    ),
    max_leaves=4,
)


@given(HINTS, HINTS, HINTS)
def test_the_schema_is_that_of_transformers(first, second, returned):
    class Kit:
        def look(self, a: first, *, b: second = None) -> returned:
            """
            Looks.

            Args:
                a: One,
                    on two lines.
                b: Two. (choices: ["x", "y"])
            Returns:
                What it saw.
            """

    sent = pickle.dumps(describe(Kit().look, "look"))
    try:
        wanted = get_json_schema(Kit().look)
    except TypeHintParsingException:
        with pytest.raises(UsageError, match="look cannot be described"):
            schema_of(pickle.loads(sent))
    else:
        assert schema_of(pickle.loads(sent)) == wanted


def test_a_hint_that_names_nothing_is_refused():
    def look(a: "Missing"):  # noqa: F821
        """Looks."""

    with pytest.raises(UsageError, match="Missing"):
        describe(look, "look")
