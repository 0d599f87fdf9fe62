"""vLLM: prompts to samples."""
