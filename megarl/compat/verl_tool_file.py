"""Read verl's YAML file of tools. The trainer does, since the tools' own interpreter may have no YAML library."""

from pathlib import Path

import yaml

from megarl.compat.verl_rewards_and_tools import ListedTool
from megarl.errors import UsageError, first_line
from megarl.text_files import read_text

MAX_YAML_BYTES = 1 << 20


def read_tool_file(path: Path) -> list[ListedTool]:
    try:
        entries = yaml.safe_load(read_text(path, "--tools", MAX_YAML_BYTES))["tools"]
        names = [entry["class_name"].rpartition(".") for entry in entries]
        configs = [{**(entry.get("config") or {})} for entry in entries]
    except (yaml.YAMLError, RecursionError, AttributeError, LookupError, TypeError) as error:
        raise UsageError(
            f"--tools {path} must hold a list `tools`, each with a class_name, as verl's do ({first_line(error)})."
        ) from None
    tools = []
    for entry, config, (module, _, name) in zip(entries, configs, names, strict=True):
        if config.get("type", "native") != "native":
            raise UsageError(f"--tools {path}: {name} has the type {config['type']}. Wrap it in a native tool.")
        tools.append(ListedTool(module, name, path.resolve().parent, config, entry.get("tool_schema")))
    return tools
