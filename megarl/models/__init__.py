"""Model families, and the Megatron model that runs them."""
