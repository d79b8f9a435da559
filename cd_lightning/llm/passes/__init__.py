"""The forward pass: batches, the prefix tree, forks, and their checks against the plain pass."""
