"""What a model is made of, read from its config. One file for each family, and no Megatron."""
