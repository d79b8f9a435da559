"""Finding and loading an LLM, and all that depends on its architecture or its tokenizer."""
