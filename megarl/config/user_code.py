"""Settings of where code runs: the user's own, and the model's."""

from pydantic import field_validator
from pydantic_core import PydanticCustomError

from megarl.config.fields import Section, setting
from megarl.sandbox.records import CHOICE, CHOICES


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

    @field_validator("sandbox")
    @classmethod
    def _a_known_sandbox(cls, value: str) -> str:
        if not CHOICE.fullmatch(value):
            raise PydanticCustomError("sandbox", f"Input should be {CHOICES}")
        return value
