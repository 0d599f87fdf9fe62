"""How a process for the user's code is started, and what it is told through its environment."""

from typing import NamedTuple

SANDBOX_VARIABLE = "MEGARL_SANDBOX"
HIDDEN_PATHS_VARIABLE = "MEGARL_SANDBOX_HIDDEN"
CLOUDPICKLE_VARIABLE = "MEGARL_CLOUDPICKLE"  # under --python: the file of megarl's own cloudpickle


class ProcessSettings(NamedTuple):
    python: str = ""  # another interpreter's absolute path, or empty for megarl's own
    sandbox: str = "auto"
    hidden_paths: tuple[str, ...] = ()  # the run folder and the data, which a sandbox must not show


DEFAULT_PROCESS = ProcessSettings()
