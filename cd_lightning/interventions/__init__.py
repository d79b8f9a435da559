"""Changes to the forward pass that show where an LLM uses a concept, and steering."""
