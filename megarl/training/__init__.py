"""Packing, the pipeline schedule, sharded log-probs and the optimizer."""
