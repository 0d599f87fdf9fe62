"""Samples to scores."""
