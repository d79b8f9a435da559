"""The cache of hidden states, and filling it."""
