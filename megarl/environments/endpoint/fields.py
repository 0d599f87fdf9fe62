"""Read a request's JSON so that no field is passed over in silence."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from megarl.environments.endpoint.records import Refusal

MAX_DEPTH = 100
_KINDS = {str: "text", int: "a whole number", bool: "true or false", list: "a list", dict: "an object"}


class RequestError(Exception):
    """A request cannot be served. `problem` is the rest of a sentence that starts with the parameter's name."""

    def __init__(self, parameter: str, problem: str, status: int = 400) -> None:
        self.refusal = Refusal(f"{parameter:.200} {problem}", status, parameter[:200])


def parse_json(text: str | bytes, name: str) -> Any:
    """Returns the value. Its depth is limited, since the trainer walks it recursively."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise RequestError(name, f"is not JSON: {error}") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        containers = (one for one in level if isinstance(one, dict | list))
        level = [item for one in containers for item in (one.values() if isinstance(one, dict) else one)]
    if level:
        raise RequestError(name, f"is nested more than {MAX_DEPTH} deep.")
    return value


class Fields:
    """One object in a request. It remembers which of its fields were read, and takes null as no value."""

    def __init__(self, value: Any, path: str = "", warnings: dict[str, str] | None = None) -> None:
        if not isinstance(value, dict):
            raise RequestError(path or "The request", "must be an object.")
        self.given = {name: item for name, item in value.items() if item is not None}
        self.path = path
        self.warnings = {} if warnings is None else warnings  # the whole request's, by subject
        self.unread = set(self.given)
        self.children: list[Fields] = []

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def error(self, name: str, problem: str, status: int = 400) -> RequestError:
        return RequestError(self.path_of(name), problem, status)

    def get(self, name: str, *kinds: type, default: Any = None) -> Any:
        """Returns a field's value, which must be of one of these types."""
        self.unread.discard(name)
        value = self.given.get(name, default)
        if int in kinds and isinstance(value, float) and value.is_integer():
            return int(value)
        if name in self.given and type(value) not in kinds:
            raise self.error(name, f"must be {' or '.join(_KINDS[kind] for kind in kinds)}.")
        return value

    def require(self, name: str, *kinds: type) -> Any:
        if name not in self.given:
            raise self.error(name, "is missing.")
        return self.get(name, *kinds)

    def one_of(self, name: str, *allowed: Any, advice: str = "") -> Any:
        """Returns a field's value, which must be one of these. The first is the default."""
        self.unread.discard(name)
        value = self.given.get(name, allowed[0])
        if value not in allowed:
            wanted = " or ".join(map(json.dumps, allowed))
            raise self.error(name, f"must be {wanted} here, and is {json.dumps(value):.80}. {advice}".rstrip())
        return value

    def child(self, name: str) -> "Fields":
        """Returns the object in a field, or an empty one."""
        return self._adopt(self.get(name, dict, default={}), name)

    def items(self, name: str) -> list["Fields"]:
        """Returns the objects in a field's list."""
        return [self._adopt(item, f"{name}[{at}]") for at, item in enumerate(self.get(name, list, default=[]))]

    def accept(self, *names: str) -> None:
        """Marks fields as read that ask nothing of a reply, such as labels and hints for a cache."""
        self.unread.difference_update(names)

    def warn(self, subject: str, names: Iterable[str], text: str) -> None:
        """Marks fields as read that have no effect. If any is given, the run says so, once for each subject."""
        if given := [name for name in names if name in self.given]:
            self.accept(*given)
            self.warnings.setdefault(subject, f"The agent sets {', '.join(map(self.path_of, given))}. {text}")

    def warn_of_unread(self) -> None:
        """For messages and tools, where harnesses keep notes of their own and clients send back all that they got."""
        for fields, name in self._all_unread():
            if fields.given[name] not in ("", [], {}, False):
                text = f"The agent's messages or tools have a field {name!r:.80}, which has no effect."
                self.warnings.setdefault(f"field {name:.80}", text)
            fields.accept(name)

    def refuse_unread(self) -> None:
        for fields, name in self._all_unread():
            raise fields.error(name, "is not supported by this endpoint. Leave it out.")

    def _all_unread(self) -> Iterator[tuple["Fields", str]]:
        yield from ((self, name) for name in sorted(self.unread))
        for child in self.children:
            yield from child._all_unread()

    def _adopt(self, value: Any, name: str) -> "Fields":
        self.children.append(Fields(value, self.path_of(name), self.warnings))
        return self.children[-1]
