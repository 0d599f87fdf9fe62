"""Adapters for rewards, tools and environments that were written for TRL, verl or ms-swift."""
