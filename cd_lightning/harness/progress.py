"""A progress bar that counts converged layers, since epochs of one batch say nothing."""

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm.auto import tqdm


class ConvergenceBar(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = tqdm(
            desc="Probes",
            bar_format="{desc}: iteration {n}{postfix} [{elapsed}]",
            initial=trainer.global_step,
            leave=False,
            disable=not self._enabled,
        )

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        converged = int(trainer.callback_metrics.get("converged", 0))
        self._bar.set_postfix_str(f"{converged} at the optimum", refresh=False)
        self._bar.update()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar.close()

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()
