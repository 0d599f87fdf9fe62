"""Files to tokenized prompts, and their order."""
