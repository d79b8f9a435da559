"""Generating responses in batches, and where a response ends."""
