"""Load the rewards, run them in worker processes, and turn their results into each sample's score."""
