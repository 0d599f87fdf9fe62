"""The run folder and the manifest of a checkpoint. Nothing here imports torch."""
