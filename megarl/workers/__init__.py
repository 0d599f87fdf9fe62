"""Processes for code that may hang or crash, so that it can be killed and replaced."""
