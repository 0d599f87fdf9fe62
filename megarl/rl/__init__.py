"""Reinforcement learning, as a loop over a `Generator` and some `Trainer`s. Start reading at loop.py."""
