"""Process groups, the device, and failing together."""
