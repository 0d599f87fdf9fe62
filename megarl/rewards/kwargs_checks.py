"""Validate the --reward-kwargs of a built-in reward, a judge, a server or a model."""

from pydantic import BaseModel, ConfigDict, ValidationError

from megarl.errors import UsageError, suggest
from megarl.reward_types import RewardSpec


class RewardOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


def read_options[T: RewardOptions](kind: type[T], spec: RewardSpec) -> T:
    if unknown := sorted(spec.kwargs.keys() - kind.model_fields):
        known = f"It takes {', '.join(kind.model_fields) or 'none'}.{suggest(unknown[0], kind.model_fields)}"
        raise UsageError(f"--reward-kwargs gives {spec.name} the argument {unknown[0]}, which it lacks. {known}")
    try:
        return kind(**spec.kwargs)
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(f"--reward-kwargs, {spec.name}'s {first['loc'][0]}: {first['msg']}.") from None
