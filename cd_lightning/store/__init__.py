"""The store of all that is costly to compute, and where a run gets its hidden states from."""
