"""Metrics, saved samples and the report."""
