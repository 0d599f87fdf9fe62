"""Which of the machine's files bubblewrap shows: system libraries and this interpreter, and none of the user's."""

import os
import site
import sys
from pathlib import Path

_OFTEN_LINKS = ("/bin", "/lib", "/lib64")
# Not all of /usr: projects live in /usr/src and data in /usr/share.
_SYSTEM = (
    *("/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec", "/usr/local/lib"),
    *("/usr/share/zoneinfo", "/etc/alternatives", "/etc/ld.so.cache"),
)


def package_folders() -> list[str]:
    """Return the folders of installed packages. Those that are installed as editable live elsewhere, and stay out."""
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    return [folder for folder in (*users, *site.getsitepackages()) if os.path.isdir(folder)]


def library_folders() -> list[str]:
    """Return the library folders in LD_LIBRARY_PATH, which a cluster's modules set for the interpreter."""
    folders = map(Path, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return [str(one) for one in folders if one.is_absolute() and one.name in ("lib", "lib64") and one.is_dir()]


def visible_paths() -> list[Path]:
    """Return the files and folders to show, none of them inside another.

    A virtual environment is shown part by part, since its folder may be the project's own.
    """
    python = [
        *(f"{prefix}/{name}" for prefix in (sys.base_prefix, sys.base_exec_prefix) for name in ("lib", sys.platlibdir)),
        *(f"{sys.prefix}/pyvenv.cfg", *package_folders(), *library_folders()),
    ]
    targets = map(os.path.realpath, (*python, *_OFTEN_LINKS, sys.executable))
    paths = {Path(path) for path in (*_SYSTEM, *python, *targets)}
    existing = {path for path in paths if path.exists()}
    return sorted(path for path in existing if existing.isdisjoint(path.parents))


def links_to(visible: list[Path]) -> list[Path]:
    """Return the paths outside the visible ones that must lead into them, such as a virtual environment's Python."""
    paths = [Path(path) for path in (*_OFTEN_LINKS, sys.executable) if os.path.exists(path)]
    outside = [path for path in paths if {path, *path.parents}.isdisjoint(visible)]
    return [path for path in outside if set(outside).isdisjoint(path.parents)]


def masked_paths(visible: list[Path], private: list[str]) -> list[Path]:
    """Return where the private paths would show inside the visible ones, as a data set that a package ships would."""
    needed = [Path(folder).resolve() for folder in (os.path.dirname(os.__file__), *package_folders())]
    hidden = [path for path in (Path(one).resolve() for one in private) if path.exists()]
    hidden = [path for path in hidden if not any(folder.is_relative_to(path) for folder in needed)]
    real = {shown: shown.resolve() for shown in visible}
    masked = {
        shown / path.relative_to(real[shown]) for path in hidden for shown in visible if real[shown] in path.parents
    }
    return sorted(path for path in masked if masked.isdisjoint(path.parents))
