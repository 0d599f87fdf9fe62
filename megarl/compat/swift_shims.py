"""Stand-ins for what a reward plugin imports from ms-swift."""

import logging
from typing import Any


class ORM:
    def __init__(self, args: Any = None, **kwargs: Any) -> None:
        self.args = args


class AsyncORM(ORM):
    pass


NAMES: dict[str, Any] = {"ORM": ORM, "AsyncORM": AsyncORM, "get_logger": lambda *_, **__: logging.getLogger("swift")}
NAMES |= {name: {} for name in ("orms", "prms", "rm_plugins", "multi_turns", "envs", "context_managers")}
