"""From the test rows' scores to a run's result."""

import torch

from cd_lightning import __version__
from cd_lightning.analysis.notices import curve_notices, label_notices
from cd_lightning.analysis.points import depth_points
from cd_lightning.checkpoints import Trained
from cd_lightning.data.overlap import Overlap
from cd_lightning.probes.metrics import layer_curves
from cd_lightning.probes.stack import ProbeStack
from cd_lightning.reporting.export import exported
from cd_lightning.reporting.files import Scores
from cd_lightning.reporting.result import Baselines, Result, Transfer
from cd_lightning.reporting.settings import Provenance, Settings, library_versions
from cd_lightning.serving import Server


def assess(server: Server, trained: Trained, stack: ProbeStack, scores: Scores) -> Result:
    plan, classes = server.plan, trained.settings.classes
    curves = layer_curves(scores.logits, scores.labels)
    blind = [layer for layer, scale in enumerate(trained.state_scale) if scale == 0]
    counts = scores.labels.bincount(minlength=len(classes)).tolist()
    majority = counts[trained.class_counts.index(max(trained.class_counts))] / len(scores.ids)
    return Result(
        settings=Settings(**vars(trained.settings) | vars(plan.settings)),
        data=plan.reading,
        n_train=sum(trained.class_counts),
        n_test=len(scores.ids),
        n_truncated=plan.states.prompts.n_cut,
        curves=curves,
        points=depth_points(curves.accuracy, blind, len(classes)),
        baselines=Baselines(majority),
        state_scale=trained.state_scale,
        extraction=server.supply.extraction,
        training=trained.outcome,
        warnings=[
            *server.notices(),
            *label_notices(classes, plan.reading.class_counts, counts, majority),
            *curve_notices(trained.outcome.converged, blind),
        ],
        provenance=Provenance(
            {"cd_lightning": __version__, **library_versions()}, server.ranks(), plan.fingerprints
        ),
        transfer=_transfer(plan.overlap, trained, scores) if plan.overlap else None,
        exported=exported(stack.for_raw_states(), trained.settings),
    )


def _transfer(met: Overlap, trained: Trained, scores: Scores) -> Transfer:
    new = torch.tensor([row in met.unseen for row in scores.ids])
    unseen = layer_curves(scores.logits[..., new], scores.labels[new]) if met.unseen else None
    return Transfer(trained.settings.dataset, met.prompts, met.groups, len(met.unseen), unseen)
