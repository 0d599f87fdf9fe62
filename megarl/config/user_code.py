"""Settings of where code runs: the user's own, and the model's."""

from megarl.config.fields import Section, setting


class CodeSettings(Section):
    """Running code"""

    python: str = setting(
        "",
        "The interpreter for your rewards, tools, environment or agent, such as another virtual environment's. "
        "Default: megarl's own.",
        resume="free",
    )
    sandbox: str = setting(
        "auto", "Where the model's code runs: auto, bubblewrap, apptainer:IMAGE, or none to run it bare.", resume="free"
    )
