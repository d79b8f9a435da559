"""The callbacks of a run. Each learns of the run from its batch alone: see `run_batch.py`."""

from cd_lightning.callbacks.concept_depth import ConceptDepth

__all__ = ["ConceptDepth"]
