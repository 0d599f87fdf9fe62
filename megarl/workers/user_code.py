"""Import the user's object from `file.py:name` or `package.module:name`."""

import importlib
import importlib.machinery
import importlib.util
import sys
import sysconfig
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from megarl.compat import import_shims, swift_rewards
from megarl.errors import UsageError, suggest

ADDED_PATHS: list[str] = []  # the folders that were added to the path for the user's code


def split_spec(spec: str) -> tuple[str, str]:
    """Return the file or module, and the name in it. Either may be empty."""
    place, _, name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
    return place, name


def check_file(spec: str, flag: str) -> None:
    place, _ = split_spec(spec)
    if place.endswith(".py") and not Path(place).expanduser().is_file():
        raise UsageError(f"{flag} {spec}: there is no file {place}.")


def import_near(name: str, folder: Path) -> ModuleType:
    """Import a module by its dotted name, from the working folder, from `folder` or from one above that."""
    import_shims.install()
    top = name.partition(".")[0]
    for place in (Path.cwd(), folder, *folder.parents):
        if (place / top).is_dir() or (place / f"{top}.py").is_file():
            _add_to_path(place)
            break
    return importlib.import_module(name)


def load_module(place: str) -> ModuleType:
    import_shims.install()
    return _import_file(Path(place).expanduser().resolve()) if place.endswith(".py") else importlib.import_module(place)


def load_object(spec: str, flag: str, default_name: str = "") -> Any:
    """Return the object that `spec` names. Errors name `flag`."""
    place, name = split_spec(spec)
    if not place or not (name := name or default_name):
        raise UsageError(f"{flag} {spec} must be file.py:name or package.module:name.")
    found: Any = load_module(place)
    registered = swift_rewards.registered_rewards(found)
    if name in registered and name not in vars(found):
        return registered[name]
    for part in name.split("."):
        if not hasattr(found, part):  # not by vars(), since a module may load its names lazily
            offered = [key for key in (*dir(found), *registered) if not key.startswith("_")]
            raise UsageError(f"{flag} {spec}: {place} defines no {name}.{suggest(part, offered)}")
        found = getattr(found, part)
    return found


@cache
def _import_file(path: Path) -> ModuleType:
    """Import the file as a module of its folder, so that it can import its neighbours by name or relatively."""
    root = path.parent
    while (root / "__init__.py").exists() and root != root.parent:
        root = root.parent
    for folder in dict.fromkeys((root, path.parent)):
        _add_to_path(folder)
    parts = (*path.parent.relative_to(root).parts, path.stem)
    if root != path.parent and all(map(str.isidentifier, parts)) and _is_found_in(parts[0], root):
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    # Packages made up for its folder and the one above, with no __init__.py run.
    above = f"megarl_user_{len(sys.modules)}"
    for name, folder in ((above, path.parent.parent), (f"{above}.here", path.parent)):
        package = importlib.machinery.ModuleSpec(name, None, is_package=True)
        package.submodule_search_locations = [str(folder)]
        sys.modules[name] = importlib.util.module_from_spec(package)
    spec = importlib.util.spec_from_file_location(f"{above}.here.{path.stem.replace('.', '_')}", path)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _add_to_path(folder: Path) -> None:
    """Add the folder to sys.path, before installed packages but after Python's own: verl's users have a math.py."""
    if str(folder) not in sys.path:
        own = [at for at, entry in enumerate(sys.path) if Path(entry).name == "lib-dynload"]
        own += [at for at, entry in enumerate(sys.path) if entry == sysconfig.get_path("stdlib")]
        sys.path.insert(max(own, default=len(sys.path)) + 1, str(folder))
        ADDED_PATHS.append(f"{folder}/")


def _is_found_in(package: str, root: Path) -> bool:
    spec = importlib.util.find_spec(package)
    return bool(spec and spec.origin and Path(spec.origin).resolve().parent == root / package)
