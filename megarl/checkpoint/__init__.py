"""The run folder: saving, resuming, exporting and converting."""
