"""Asks an LLM a dataset's question and scores its answers (Jin et al. 2025, section 4.2.1)."""
