"""Checks and times the package on a GPU, with no network and no data files."""
