"""Read which arguments a user's function takes, so that it is passed only those."""

import inspect
from collections.abc import Callable
from typing import Any


class Parameters:
    """The parameters of a callable. `names` and `required` leave out *args and **kwargs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.names = [p.name for p in named]
        self.required = [p.name for p in named if p.default is p.empty]
        self.positional_only = [p.name for p in named if p.kind is p.POSITIONAL_ONLY]
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def accepted(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Return those of the keyword arguments that the callable takes."""
        return {name: value for name, value in arguments.items() if self.takes_any or name in self.names}
