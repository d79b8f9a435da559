"""The LLM: its weights, its prompts, its forward pass and its responses."""
