"""Advantages and losses: pure functions on tensors, with no process groups."""
