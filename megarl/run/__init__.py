"""A training job: checking, building, the loop, collecting, evaluating, saving and the deadline."""
