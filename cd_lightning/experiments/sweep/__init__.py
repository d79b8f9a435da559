"""Runs `fit` for every model, dataset and variant that a file names."""
