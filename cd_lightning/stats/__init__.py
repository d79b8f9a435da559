"""Scores in, findings out: pure functions over arrays, with no files and no LLM."""
