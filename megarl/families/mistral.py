"""Mistral: Llama with an optional sliding window."""

from megarl.families.family import Family


class Mistral(Family):
    model_type, class_prefix = "mistral", "Mistral"
