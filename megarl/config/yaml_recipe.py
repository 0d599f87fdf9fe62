"""A YAML recipe. Each setting's own type decides how its text is read, so `out: 1.10` is not a number."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import yaml

from megarl.config.input_size_limits import MAX_DIGITS, MAX_RECIPE_BYTES, MAX_SETTING_DEPTH, TOO_MANY_DIGITS, too_deep
from megarl.config.root_config import Config
from megarl.errors import UsageError
from megarl.text_files import read_text

_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """YAML without its guesses: 010 is ten, and 1:30 and 2026-12-26 are text."""

    def integer(self, node: yaml.ScalarNode) -> int | str:
        if len(node.value) > MAX_DIGITS:
            raise UsageError(f"{self.name}, line {node.start_mark.line + 1} {TOO_MANY_DIGITS}")
        if ":" in node.value:
            return node.value
        digits = node.value.replace("_", "")
        return int(digits) if digits.lstrip("+-").isdigit() else self.construct_yaml_int(node)

    def decimal(self, node: yaml.ScalarNode) -> float | str:
        return node.value if ":" in node.value else self.construct_yaml_float(node)

    def text(self, node: yaml.ScalarNode) -> str:
        return node.value


_Loader.add_constructor(_TAG + "int", _Loader.integer)
_Loader.add_constructor(_TAG + "float", _Loader.decimal)
_Loader.add_constructor(_TAG + "timestamp", _Loader.text)


def setting_name(key: Any) -> str:
    return str(key).lstrip("-").replace("-", "_")


def read_recipe(path: Path) -> dict[str, Any]:
    text = recipe_text(path)
    with _as_yaml(path):
        loader = _Loader(text)
        loader.name = str(path)
        root = loader.get_single_node()
        return _settings(loader, root, str(path))


def _settings(loader: _Loader, root: yaml.Node | None, place: str) -> dict[str, Any]:
    """Reads a recipe's own mapping, or one of its tasks."""
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise UsageError(f"{place} must hold one `setting: value` on each line.")
    counts = Counter(setting_name(key.value) for key, _ in root.value)
    if twice := sorted(name for name, count in counts.items() if count > 1):
        raise UsageError(f"{place} sets {', '.join(twice)} more than once. Keep one.")
    if blank := [key.value for key, node in root.value if node.value == "" and not node.style]:
        raise UsageError(f"{place} gives no value for {blank[0]}. Give one, or remove the line.")
    loader.flatten_mapping(root)
    return {setting_name(key.value): _value(loader, setting_name(key.value), node) for key, node in root.value}


def recipe_text(path: Path) -> str:
    """Returns a recipe's text, after checking its limits on the parser's events, with no alias expanded."""
    text = read_text(path, "--config", MAX_RECIPE_BYTES)
    size = 0
    anchored = dict[str | None, int]()
    unclosed: list[tuple[str | None, int]] = []  # each one's anchor, and the size before it
    with _as_yaml(path):
        for event in yaml.parse(text, _Loader):
            if isinstance(event, yaml.CollectionStartEvent):
                unclosed.append((event.anchor, size))
                anchored[event.anchor] = MAX_RECIPE_BYTES + 1  # an alias inside its own anchor never ends
                size += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                anchor, before = unclosed.pop()
                anchored[anchor] = size - before
            elif isinstance(event, yaml.ScalarEvent):
                if len(event.value) > MAX_DIGITS and not event.style and event.value.lstrip("+-").isdigit():
                    raise UsageError(f"{path} {TOO_MANY_DIGITS}")
                anchored[event.anchor] = len(event.value) or 1
                size += anchored[event.anchor]
            elif isinstance(event, yaml.AliasEvent):
                size += anchored.get(event.anchor, 0)
            if len(unclosed) > MAX_SETTING_DEPTH + 1:
                raise UsageError(f"{path} {too_deep(MAX_SETTING_DEPTH)}")
            if size > MAX_RECIPE_BYTES:
                raise UsageError(
                    f"{path} is larger than {MAX_RECIPE_BYTES >> 20} MiB once its aliases (*name) are expanded. "
                    "Use fewer, and none inside its own anchor."
                )
    return text


@contextmanager
def _as_yaml(path: Path) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        reason = ", ".join(filter(None, (error.context, error.problem)))
        raise UsageError(
            f"{path}, line {line} is not valid YAML: {reason:.200}. "
            "Indent with spaces, and put text that holds punctuation in quotes."
        ) from None
    except RecursionError:  # a chain of aliases, each inside the next one's anchor
        raise UsageError(f"{path} {too_deep(MAX_SETTING_DEPTH)}") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:  # a control character, or a value against its !!tag
        raise UsageError(f"{path} is not valid YAML: {' '.join(str(error).split()):.200}") from None


def _value(loader: _Loader, name: str, node: yaml.Node) -> Any:
    kind = Config.model_fields[name].annotation if name in Config.model_fields else None
    if name == "tasks" and isinstance(node, yaml.SequenceNode):
        return [
            _settings(loader, one, f"The task at {loader.name}, line {one.start_mark.line + 1},") for one in node.value
        ]
    if _takes_text(kind) or name == "name":
        if isinstance(node, yaml.SequenceNode):
            return [_text(loader, item) for item in node.value]
        return _text(loader, node)
    if get_origin(kind) is dict and name != "chat_template_kwargs":  # whose values end up as text
        _mark_exponents(node)
    return loader.construct_object(node, deep=True)


def _takes_text(kind: Any) -> bool:
    if get_origin(kind) is Literal:
        return "off" not in get_args(kind)  # a switch also takes true and false
    return kind is str or (get_origin(kind) is not dict and any(map(_takes_text, get_args(kind))))


def _text(loader: _Loader, node: yaml.Node) -> Any:
    if isinstance(node, yaml.ScalarNode) and node.tag.startswith(_TAG) and node.tag != _TAG + "null":
        return node.value
    return loader.construct_object(node, deep=True)


def _mark_exponents(node: yaml.Node) -> None:
    """YAML takes 1e-5 for text, for want of a decimal point. Among options, which have no type here, it is a number."""
    if isinstance(node, yaml.MappingNode):
        for _, value in node.value:
            _mark_exponents(value)
    elif isinstance(node, yaml.ScalarNode) and not node.style and re.fullmatch(r"[-+]?\d+[eE][-+]\d+", node.value):
        node.tag = _TAG + "float"
