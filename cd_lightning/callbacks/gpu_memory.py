"""The callback that leaves a GPU's memory to the probes."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer


class FreeGpu(Callback):
    """Before the probes train, unloads an LLM that a sweep keeps on a GPU for its next cell.

    Training sizes itself by the memory that is free. `LayerProbes` adds this to any Trainer.
    """

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        from cd_lightning.llm.saved import unload_from_gpu  # Slow to import.

        unload_from_gpu()
