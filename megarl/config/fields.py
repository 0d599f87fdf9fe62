"""What settings are made of. A field of a section is a flag, a recipe key, its help and its line in the docs."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field
from pydantic.fields import FieldInfo

Count = Annotated[int, Field(ge=1, le=10**9)]
Whole = Annotated[int, Field(ge=0, le=10**9)]
Amount = Annotated[float, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Switch = Literal["auto", "on", "off"]

# Whether a resumed run may change a setting: freely, only with --accept-changes, or never.
OnResume = Literal["free", "asks", "fixed"]


def setting[T](default: T, text: str, resume: OnResume = "asks") -> T:
    return Field(default, description=text, json_schema_extra={"resume": resume})


class Section(BaseModel):
    """Its docstring is its heading in the help."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @classmethod
    def on_resume(cls, name: str) -> OnResume:
        extra: Any = cls.model_fields[name].json_schema_extra
        return extra["resume"]

    @classmethod
    def own_fields(cls) -> dict[str, FieldInfo]:
        """Returns its settings without those of a section that it builds on."""
        return {name: field for name, field in cls.model_fields.items() if name in cls.__annotations__}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
