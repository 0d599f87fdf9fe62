"""Calls between the tests' process and the solution's. Plain values are copied, and other objects stay put."""

from __future__ import annotations

import builtins
import os

from . import messages, values

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_ANSWERS = ("returned", "raised")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "getattr": getattr,
    "setattr": setattr,
    "getitem": lambda target, key: target[key],
    "setitem": lambda target, key, value: target.__setitem__(key, value),
    "iter": iter,
    "next": next,
    "len": len,
    "bool": bool,
    "str": str,
}


class Remote:
    """An object in the other process. It equals only itself, and has no order and no arithmetic."""

    def __init__(self, peer: Peer, number: int) -> None:
        vars(self)["_request"] = lambda operation, *arguments: peer.request(operation, number, *arguments)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        result, changed = self._request("call", arguments, keywords)
        for given, now in zip((*arguments, *keywords.values()), changed):  # noqa: B905 (empty if none changed)
            if isinstance(given, (list, bytearray)):
                given[:] = now
            elif isinstance(given, (dict, set)):
                given.clear()
                given.update(now)
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__name__":  # libraries act on such names, as on __array_interface__
            raise AttributeError(name)
        return self._request("getattr", name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._request("setattr", name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._request("getitem", key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._request("setitem", key, value)

    def __iter__(self) -> Any:
        return self._request("iter")

    def __next__(self) -> Any:
        return self._request("next")

    def __len__(self) -> int:
        return self._request("len")

    def __bool__(self) -> bool:
        return self._request("bool")

    def __str__(self) -> str:
        return self._request("str")


class Peer:
    """One end of the connection. While it waits for an answer, it answers the other end's requests."""

    def __init__(self, reading: int, writing: int, may_access: Callable[[Any, str], bool]) -> None:
        """`may_access` says whether the other end may get or set an attribute of one of this end's objects."""
        self.reading = reading
        self.writing = writing
        self.may_access = may_access
        # This end's objects have the numbers from 0 up, and the other end's, which it numbers likewise, their `~`.
        self.objects: dict[int, Any] = {}
        self.numbers: dict[int, int] = {}

    def refer(self, value: Any) -> int:
        """Return the number of an object, from now on open to the other end's requests if it is one of this end's."""
        if id(value) not in self.numbers:
            self._remember(len(self.objects), value)
        return self.numbers[id(value)]

    def resolve(self, their_number: int) -> Any:
        if their_number >= 0 and ~their_number not in self.objects:
            self._remember(~their_number, Remote(self, their_number))
        return self.objects[~their_number]

    def request(self, operation: str, number: int, *arguments: Any) -> Any:
        messages.send(self.writing, values.encode((operation, number, *arguments), self.refer))
        kind, *content = self.serve()
        if kind == "returned":
            return content[0]
        error = getattr(builtins, content[0])
        if not issubclass(error, Exception) or (error is StopIteration and operation != "next"):
            error = RuntimeError  # one of these could end the tests, or a loop over them, as if all was well
        raise error(content[1])

    def serve(self) -> tuple[Any, ...]:
        """Answer requests until an answer comes, and return that. If the other end is gone or garbled, exit."""
        try:
            while (message := values.decode(messages.receive(self.reading), self.resolve))[0] not in _ANSWERS:
                messages.send(self.writing, self._answer(*message))
        except BaseException:
            os._exit(1)  # not an exception, which a test might catch
        return message

    def _answer(self, operation: str, number: int, *arguments: Any) -> bytes:
        try:
            target = self.objects[number]
            if operation in ("getattr", "setattr") and not self.may_access(target, arguments[0]):
                raise AttributeError(arguments[0])
            if operation == "call":
                result = self._call(target, *arguments)
            else:
                result = _OPERATIONS[operation](target, *arguments)
            return values.encode(("returned", result), self._refer_to_result)
        except Exception as error:
            kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
            name = "ValueError" if isinstance(error, UnicodeError) else kind.__name__  # which takes only a message
            return values.encode(("raised", name, str(error)), self.refer)

    def _call(self, target: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, tuple[Any, ...]]:
        """Return the call's result, and its arguments if it changed them in place."""
        given = (*arguments, *keywords.values())
        before = values.encode(given, self.refer)
        result = target(*arguments, **keywords)
        if type(result) is target and isinstance(result, (list, dict, set)) and target.__module__ == "solution":
            result = _ByReference(result)  # such as a cache that extends OrderedDict, whose methods will be called
        return result, () if values.encode(given, self.refer) == before else given

    def _refer_to_result(self, value: Any) -> int:
        return self.refer(value.target if isinstance(value, _ByReference) else value)

    def _remember(self, number: int, value: Any) -> None:
        self.objects[number] = value
        self.numbers[id(value)] = number


class _ByReference:
    def __init__(self, target: Any) -> None:
        self.target = target
