"""Plain values as bytes. The reader trusts nothing: all that it can be made to build is in this file.

A value is a list of words in postfix order, so `[1, "a"]` is `i1 s61 l2`. A subclass of a plain type travels as that
type, without its own methods, and any other object as a reference.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_CONSTANTS = (None, False, True, int, float, complex, bool, str, bytes, list, tuple, set, frozenset, dict)
_CONSTANT_WORDS = {id(constant): f"c{index}" for index, constant in enumerate(_CONSTANTS)}
_COLLECTIONS: dict[str, Any] = {"l": list, "t": tuple, "e": set, "z": frozenset}

# For each other class, the arguments from which it is built again.
_ARGUMENTS: dict[str, Callable[[Any], tuple[Any, ...]]] = {
    "builtins.bytearray": lambda value: (bytes(value),),
    "builtins.complex": lambda value: (value.real, value.imag),
    "builtins.range": lambda value: (value.start, value.stop, value.step),
    "array.array": lambda value: (value.typecode, value.tolist()),
    "collections.Counter": lambda value: (dict(value),),
    "collections.OrderedDict": lambda value: (dict(value),),
    "collections.deque": lambda value: (list(value), value.maxlen),
    "datetime.date": lambda value: (value.year, value.month, value.day),
    "datetime.datetime": lambda value: (*value.timetuple()[:6], value.microsecond, value.tzinfo),
    "datetime.time": lambda value: (value.hour, value.minute, value.second, value.microsecond, value.tzinfo),
    "datetime.timedelta": lambda value: (value.days, value.seconds, value.microseconds),
    "datetime.timezone": lambda value: (value.utcoffset(None),),
    "decimal.Decimal": lambda value: (str(value),),
    "fractions.Fraction": lambda value: (value.numerator, value.denominator),
}


def encode(value: Any, refer: Callable[[Any], int]) -> bytes:
    """Return the value as bytes. `refer` gives a number for each object that is not plain."""
    words: list[str] = []
    _write(value, words, refer)
    return " ".join(words).encode()


def _write(value: Any, words: list[str], refer: Callable[[Any], int]) -> None:
    if id(value) in _CONSTANT_WORDS:
        words.append(_CONSTANT_WORDS[id(value)])
    elif isinstance(value, int):
        words.append(f"i{int(value):x}")
    elif isinstance(value, float):
        words.append(f"f{value.hex()}")
    elif isinstance(value, str):
        words.append(f"s{value.encode('utf-8', 'surrogatepass').hex()}")
    elif isinstance(value, bytes):
        words.append(f"b{value.hex()}")
    elif type(value).__module__ == "numpy" and not hasattr(value, "__len__") and hasattr(value, "item"):
        _write(value.item(), words, refer)
    elif parts := _parts(value):
        tag, items = parts
        for item in items:
            _write(item, words, refer)
        words.append(f"{tag}{len(items)}")
    else:
        words.append(f"r{refer(value)}")


def _parts(value: Any) -> tuple[str, Any] | None:
    """Return the tag and the items of a value that is built from others."""
    name = f"{type(value).__module__}.{type(value).__name__}"
    if name in _ARGUMENTS:
        return "o", (name, *_ARGUMENTS[name](value))
    if name == "numpy.ndarray":
        return "a", (value.tolist(),)
    if isinstance(value, dict):
        return "d", [part for pair in value.items() for part in pair]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "n", (type(value).__name__, value._fields, *value)
    return next(((tag, value) for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), None)


def decode(content: bytes, resolve: Callable[[int], Any]) -> Any:
    """Return the value. `resolve` gives the object for each reference's number."""
    readers: dict[str, Callable[[str], Any]] = {
        "c": lambda text: _CONSTANTS[int(text)],
        "i": lambda text: int(text, 16),
        "f": float.fromhex,
        "s": lambda text: bytes.fromhex(text).decode("utf-8", "surrogatepass"),
        "b": bytes.fromhex,
        "r": lambda text: resolve(int(text)),
    }
    stack: list[Any] = []
    for word in content.decode().split():
        if word[0] in readers:
            stack.append(readers[word[0]](word[1:]))
        else:
            first = len(stack) - int(word[1:])
            stack[first:] = [_built(word[0], stack[first:])]
    (value,) = stack
    return value


def _built(tag: str, items: list[Any]) -> Any:
    if tag == "d":
        return {items[at]: items[at + 1] for at in range(0, len(items), 2)}
    if tag == "n":
        return __import__("collections").namedtuple(items[0], items[1], rename=True)(*items[2:])
    if tag == "a":
        return __import__("numpy").array(items[0])
    if tag == "o" and items[0] in _ARGUMENTS:
        module, name = items[0].split(".")
        return getattr(__import__(module), name)(*items[1:])
    return _COLLECTIONS[tag](items)
