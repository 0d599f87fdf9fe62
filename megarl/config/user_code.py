"""Settings of where code runs: the user's own, and the model's."""

from megarl.config.fields import Section, setting


class CodeSettings(Section):
    """Running code"""

    python: str = setting(
        "",
        "Another virtual environment, or its interpreter, for your own rewards, tools, environment or agent. "
        "Default: megarl's own.",
        resume="free",
    )
    sandbox: str = setting(
        "auto", "Where the model's code runs: auto, bubblewrap, apptainer:IMAGE, or none to run it bare.", resume="free"
    )
