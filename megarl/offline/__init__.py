"""Supervised training, DPO and reward models: the methods that train on a fixed data set, with no generator."""
