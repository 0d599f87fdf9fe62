"""Flags in, exit code out. Each module imports the heavy libraries only after its flags are read."""
