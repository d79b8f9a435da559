"""When a run writes its checkpoint. An iteration often takes less time than writing one."""

import time

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

SECONDS_BETWEEN = 5


class OccasionalCheckpoint(ModelCheckpoint):
    """Saves after the first iteration, then every few seconds, and after the last."""

    _due = -float("inf")

    @property
    def state_key(self) -> str:
        """ModelCheckpoint's own key, so that either resumes the other's runs without a warning."""
        return super().state_key.replace(type(self).__qualname__, ModelCheckpoint.__qualname__)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The ranks save together, so one clock decides.
        if trainer.strategy.broadcast(is_last_iteration(trainer) or time.monotonic() >= self._due):
            super().on_train_epoch_end(trainer, pl_module)
            self._due = time.monotonic() + SECONDS_BETWEEN


def is_last_iteration(trainer: Trainer) -> bool:
    """Whether the iteration that has just been taken is the last. An epoch is one step."""
    limits = (trainer.max_epochs or -1, trainer.max_steps)
    return trainer.should_stop or any(0 < limit <= trainer.global_step for limit in limits)
