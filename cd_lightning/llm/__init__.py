"""From prompts to hidden states: loading, sites, batching, extraction and the cache."""
