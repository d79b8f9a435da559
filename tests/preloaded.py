"""The imports that the fork server makes once, so that no process forked from it repeats them."""

# ruff: noqa: F401

from cd_lightning.cli.process import quick_imports

with quick_imports():
    import torch.utils.tensorboard
    import transformers.models.llama.modeling_llama

    import cd_lightning.analysis.text_baseline
    import cd_lightning.assessment.assess
    import cd_lightning.cli.fit
    import cd_lightning.interventions.direction_edits
    import cd_lightning.planning.planner
    import cd_lightning.reporting.pictures
    import tests.processes
