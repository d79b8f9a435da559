"""Labelled texts: the catalogue, prompts and splits."""
