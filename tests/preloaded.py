"""The imports that the fork server makes once, so that no process forked from it repeats them."""

# ruff: noqa: F401

from cd_lightning.cli.process import quick_imports

with quick_imports():
    import torch.utils.tensorboard
    import transformers.models.llama.modeling_llama

    import cd_lightning.cli.fit
    import cd_lightning.experiments.edits.editing
    import cd_lightning.runs.assessment
    import cd_lightning.runs.pictures
    import cd_lightning.runs.planning
    import cd_lightning.stats.baselines
    import tests.processes
