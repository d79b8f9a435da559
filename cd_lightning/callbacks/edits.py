"""The callback that edits the LLM's states, to find where a concept is used."""

from lightning.pytorch import Callback, LightningModule, Trainer

from cd_lightning.run_batch import fit_batch


class DirectionEdits(Callback):
    """Finds the directions between the labels, and with `--data.answers` edits each layer.

    It needs no probes, so it runs before they are trained, while their memory is still free.
    `LayerProbes` adds it to any Trainer.
    """

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Slow to import.
        from cd_lightning.interventions.direction_edits import follow_directions, has_directions

        batch = fit_batch(trainer)
        if has_directions(batch.plan):
            loader = batch.loader
            with batch.stopping_at_once():
                batch.findings.append(follow_directions(loader))
