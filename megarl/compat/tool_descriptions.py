"""A function's JSON schema, as Transformers makes it from type hints and a docstring.

The function's own process may have no Transformers. So it describes the function, and the trainer makes the schema.
"""

import enum
import inspect
import pkgutil
import types
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from megarl.errors import UsageError, first_line

_SCALARS = (int, float, str, bool, types.NoneType)
_CONTAINERS = (list, tuple, dict)
_KNOWN_CLASSES = ("PIL.Image.Image", "torch.Tensor")  # the others that Transformers can describe


class Hint(NamedTuple):
    """A type hint that refers to nothing outside the standard library."""

    kind: Any  # for any other class, its name
    arguments: tuple[Any, ...] = ()  # hints, or a Literal's values


class FunctionDescription(NamedTuple):
    name: str
    docstring: str
    has_default: dict[str, bool]  # by parameter
    hints: dict[str, Hint]


def describe(function: Callable[..., Any], name: str) -> FunctionDescription:
    try:
        parameters = inspect.signature(function).parameters.values()
        hints = {key: _portable(hint) for key, hint in get_type_hints(function).items()}
    except Exception as error:
        raise _not_described(name, error) from None
    has_default = {one.name: one.default is not one.empty for one in parameters}
    return FunctionDescription(name, inspect.getdoc(function) or "", has_default, hints)


def schema_of(description: FunctionDescription) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return get_json_schema(_stand_in(description))
    except Exception as error:
        raise _not_described(description.name, error) from None


def _not_described(name: str, error: Exception) -> UsageError:
    for_step = " An environment's own step(reply) needs the return type `-> tuple`." if name == "step" else ""
    return UsageError(
        f"The tool {name} cannot be described to the model: {first_line(error)} Give it type hints and a "
        f"docstring with `Args:`, or a name that starts with _ if it is no tool.{for_step}"
    )


def _portable(hint: Any) -> Hint:
    origin = get_origin(hint)
    values = get_args(hint) if origin is Literal else ()
    if isinstance(hint, enum.EnumMeta):
        values = tuple(member.value for member in list[Any](hint))
    if values and all(type(value) in _SCALARS for value in values):
        return Hint(Literal, values)
    if origin in (Union, types.UnionType, *_CONTAINERS):
        return Hint(origin if origin in _CONTAINERS else Union, tuple(map(_portable, get_args(hint))))
    if hint in (Any, ..., *_SCALARS, *_CONTAINERS):
        return Hint(hint)
    return Hint(f"{hint.__module__}.{hint.__qualname__}" if inspect.isclass(hint) and not origin else repr(hint))


def _rebuilt(hint: Hint) -> Any:
    if hint.kind in _KNOWN_CLASSES:
        return pkgutil.resolve_name(hint.kind)
    if isinstance(hint.kind, str):
        return type(hint.kind, (), {"__module__": "builtins"})
    arguments = hint.arguments if hint.kind is Literal else tuple(map(_rebuilt, hint.arguments))
    return hint.kind[arguments] if arguments else hint.kind


def _stand_in(description: FunctionDescription) -> Callable[..., Any]:
    """Return a function with the described name, docstring, parameters and hints."""

    def function() -> None:
        pass

    hints = {name: _rebuilt(hint) for name, hint in description.hints.items()}
    empty = inspect.Parameter.empty
    parameters = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None if optional else empty, annotation=hints.get(name, empty)
        )
        for name, optional in description.has_default.items()
    ]
    function.__name__ = description.name
    function.__doc__ = f"\n{description.docstring}"  # with that line, its indentation is not taken off twice
    function.__annotations__ = hints
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return function
