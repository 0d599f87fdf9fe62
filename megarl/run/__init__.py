"""What surrounds the steps of any training loop: its length, checkpoints and deadline."""
