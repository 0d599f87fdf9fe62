"""The console, metrics and the report."""
