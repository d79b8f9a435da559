"""The callback that turns trained probes into a concept-depth curve and its points."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import TensorBoardLogger
from torch import Tensor

from cd_lightning import __version__
from cd_lightning.analysis.notices import curve_notices
from cd_lightning.analysis.points import Points, depth_points
from cd_lightning.base.errors import InputError
from cd_lightning.datamodule import HiddenStateDataModule
from cd_lightning.probes.metrics import layer_curves
from cd_lightning.probes.rows import ALL
from cd_lightning.reporting import tensorboard, terminal
from cd_lightning.reporting.files import PICTURE, Scores, write_run
from cd_lightning.reporting.result import Rank, Result, library_versions

if TYPE_CHECKING:
    from cd_lightning.module import LayerProbes


class ConceptDepth(Callback):
    """Scores the test rows once training is over, finds the five points, and reports them.

    `LayerProbes` adds it to any Trainer. List one yourself to read its `points` afterwards.
    """

    def __init__(self) -> None:
        self.points: Points | None = None

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        folder = Path(trainer.log_dir or trainer.default_root_dir)  # A broadcast: all ranks ask.
        probes = cast("LayerProbes", pl_module)
        if probes.outcome is None:
            raise InputError(
                "No iteration was left to run. Raise --trainer.max_epochs or --trainer.max_steps."
            )
        data: HiddenStateDataModule = trainer.datamodule  # type: ignore[attr-defined]
        scores = _score(probes, data)
        result = _result(probes, data, scores, _ranks(data, str(trainer.strategy.root_device)))
        self.points = result.points
        if not trainer.is_global_zero:
            return
        write_run(folder, result, scores)
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                tensorboard.write_curves(logger.experiment, result, folder / PICTURE)
                # The logger has saved this empty by now, and saves it again only if it is gone.
                Path(logger.log_dir, logger.NAME_HPARAMS_FILE).unlink(missing_ok=True)
                logger.log_hyperparams(*tensorboard.hparams(result))
        terminal.show(result, folder)


def _score(probes: "LayerProbes", data: HiddenStateDataModule) -> Scores:
    """Each rank scores its own test rows, and all get the whole, in the order of the ids."""

    @torch.no_grad()
    def own_logits() -> Tensor:
        rows = data.test_dataloader().rows
        # Made beforehand, since small tensors kept between the blocks stop memory being reused.
        logits = torch.empty(rows.states.shape[:2], dtype=probes.stack.weight.dtype)
        for block in rows.blocks():
            logits[:, block] = probes(rows.states[ALL, block].to(probes.device))
        return logits

    logits = torch.cat(data.team.gather(own_logits), dim=1)
    rows = [row for share in data.shares(data.plan.split.test) for row in share]
    ids, order = torch.tensor([row.id for row in rows]).sort()
    labels = torch.tensor([row.label for row in rows])
    return Scores(ids.tolist(), labels[order], logits[:, order])


def _ranks(data: HiddenStateDataModule, device: str) -> list[Rank]:
    train, test = (
        map(len, data.shares(part)) for part in (data.plan.split.train, data.plan.split.test)
    )
    return list(map(Rank, data.team.gather(lambda: device), data.supply.computed, train, test))


def _result(
    probes: "LayerProbes", data: HiddenStateDataModule, scores: Scores, ranks: list[Rank]
) -> Result:
    assert probes.outcome is not None
    curves = layer_curves(scores.logits, scores.labels)
    blind = [layer for layer, scale in enumerate(probes.state_scale) if scale == 0]
    return Result(
        settings=data.plan.settings,
        l2=probes.l2,
        optimizer=probes.optimizer_name,
        n_train=len(data.plan.split.train),
        n_test=len(data.plan.split.test),
        n_truncated=data.plan.n_truncated,
        **asdict(curves),
        points=depth_points(curves.accuracy, blind),
        state_scale=probes.state_scale,
        extraction=data.supply.extraction,
        training=probes.outcome,
        notices=[*data.notices, *curve_notices(probes.outcome.converged, blind)],
        fingerprints=data.plan.fingerprints,
        versions={"cd_lightning": __version__, **library_versions()},
        ranks=ranks,
    )
