"""The forward pass: reads and edits, batches, the prefix tree and the self-check."""
