"""The callbacks of a run. `ConceptDepth` finds its points, and the others serve it."""
