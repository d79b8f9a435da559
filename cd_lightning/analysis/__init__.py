"""From a curve to its depth points."""
