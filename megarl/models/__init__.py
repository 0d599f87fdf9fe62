"""Megatron's modules for each kind of block, and one rank's part of a model."""
