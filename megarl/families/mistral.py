"""Mistral: Llama with an optional sliding window."""

from megarl.families.family import Family


class Mistral(Family):
    model_type = "mistral"
    class_prefix = "Mistral"
