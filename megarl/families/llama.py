"""Llama 2 and 3, and models with their config, such as SmolLM2."""

from megarl.families.family import Family


class Llama(Family):
    model_type = "llama"
    class_prefix = "Llama"

    def refusals(self) -> list[str]:
        found = super().refusals()
        if self.get("sliding_window"):
            found.append(f"a {self.class_prefix} config cannot have a sliding_window.")
        return found
