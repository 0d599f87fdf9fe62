"""Process groups, the device, the offload manager, and stopping all ranks together."""
