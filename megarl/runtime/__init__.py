"""Process groups, the device, what is on it, and failing together."""
