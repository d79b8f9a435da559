"""Chooses a threshold on the training rows, each scored by a probe that never saw its group.

A probe separates its own training rows too well, so a threshold from those lets too many pass.
"""

import torch

from cd_lightning.analysis.scores import Scores
from cd_lightning.analysis.threshold import Threshold, negatives_needed, threshold_for
from cd_lightning.assessment.scoring import gathered_scores
from cd_lightning.base.devices import widest_float
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import settings_from
from cd_lightning.config.settings import DataSettings, InMemory, ProbeSettings
from cd_lightning.config.wording import shown
from cd_lightning.data.split import Split, fold_numbers
from cd_lightning.data.table import IN_MEMORY
from cd_lightning.planning.loader import StateLoader
from cd_lightning.planning.pending import finished
from cd_lightning.planning.plan import Plan
from cd_lightning.planning.trained import draft_own_rows
from cd_lightning.probes.batch import ALL, Ranks, StateBatch
from cd_lightning.probes.design import Design
from cd_lightning.probes.optimizers import build_optimizer
from cd_lightning.probes.training import Job, new_stack
from cd_lightning.runs.checkpoints import CheckpointInfo

FOLDS = 5
MOST_ITERATIONS = 1000


def check_rate(trained: CheckpointInfo, rate: float) -> None:
    """Refuses a false-positive rate that the run's labels cannot give a threshold for."""
    if not 0 < rate < 1:
        raise InputError(f"The false-positive rate is {rate}. Pass a share, such as 0.05 for 5%.")
    if len(trained.class_counts) != 2:
        raise InputError("A false-positive rate is for a run with two labels. Leave it out.")
    _check_enough_negatives(trained, rate, trained.class_counts[0])


def choose_threshold(
    trained: CheckpointInfo,
    layer: int,
    rate: float,
    own_rows: DataSettings,
    in_memory: InMemory,
    device: torch.device,
    progress: bool,
) -> Threshold:
    """The threshold of a layer's probe for a false-positive `rate`. `own_rows` name the run's."""
    check_rate(trained, rate)
    if own_rows.dataset == IN_MEMORY and in_memory.table is None:
        raise InputError(
            "The threshold is chosen on the run's own rows, which were only in memory. Use the "
            "Result that probe gave, and not its folder, or save the rows and probe their file."
        )
    try:
        plan = finished(draft_own_rows(own_rows, device, in_memory, trained), progress)
    except InputError as error:
        raise InputError(
            f"The threshold is chosen on the run's own rows, which cannot be read again. {error}"
        ) from error
    negatives = {plan.keys[row.id] for row in plan.split.train if row.label == 0}
    _check_enough_negatives(trained, rate, len(negatives))  # A repeated prompt tells nothing new.
    scores = out_of_fold_scores(plan, trained, layer, progress)
    return threshold_for(scores.outputs[0, 0], scores.labels, rate)


def out_of_fold_scores(plan: Plan, trained: CheckpointInfo, layer: int, progress: bool) -> Scores:
    """The training rows' scores at one layer, by probes like the run's that are fitted in folds."""
    rows = plan.split.train
    seed = plan.settings.seed
    flag = "the false-positive rate"
    folds = plan.split.folds or fold_numbers(rows, FOLDS, seed, plan.prompts, flag)
    like_the_run = {"l2": trained.outcome.l2[layer], "choose_layer": False, "statistics": False}
    settings = settings_from(ProbeSettings, trained.settings, **like_the_run)
    design = Design(settings, Split(rows, rows, folds), plan.task, plan.prompts, seed)
    alone = ProcessGroup()
    whole = StateLoader(plan, alone, progress).batch_of(rows)
    states = whole.states[slice(layer, layer + 1), ALL]
    batch = StateBatch(states, whole.labels, ids=whole.ids)
    device = plan.source.device
    width = states.shape[-1]
    method = plan.task.training
    stack = new_stack(settings, design, (1, width), widest_float(device), seed).to(device)
    factory = method.default_optimizer(settings, width)
    optimizer = build_optimizer(stack, factory, settings.penalties[0] / len(rows))
    training = method(Job(settings, design, stack, optimizer, batch, Ranks(), lambda x, _: x))
    iterations = 0
    while iterations == 0 or (not training.finished and iterations < MOST_ITERATIONS):
        training.iterate()
        iterations += 1
    training.summary(iterations)  # It notes in the stack which fit answers for each fold.
    training.close()
    batch.parts = torch.tensor([folds[row] + 1 for row in batch.ids])
    return gathered_scores(stack, batch, alone)


def _check_enough_negatives(trained: CheckpointInfo, rate: float, count: int) -> None:
    needed = negatives_needed(rate)
    if count < needed:
        label = shown((trained.settings.classes or [""])[0])
        least = -(-1000 // count) / 1000
        raise InputError(
            f"A false-positive rate of {rate:g} needs {needed:,} different training rows with the "
            f'negative label, "{label}", and the run has {count:,}. Pass {least:g} or more, or '
            "`fit` on more such rows."
        )
