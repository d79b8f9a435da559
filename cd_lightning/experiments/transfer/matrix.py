"""The transfer matrix: each run's probes on each run's test rows."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from cd_lightning.base.devices import find_device
from cd_lightning.base.files import write_together
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, differences, tagged, values
from cd_lightning.config.settings import DataSettings, InMemory
from cd_lightning.config.wording import counted, listed
from cd_lightning.data.overlap import overlap
from cd_lightning.data.spellings import match_labels, positive_of
from cd_lightning.data.table import IN_MEMORY
from cd_lightning.data.writers import Cell, as_csv
from cd_lightning.experiments.transfer.figure import TITLES, Pair, transfer_pictures
from cd_lightning.llm.saved import reusing_llms
from cd_lightning.module import LayerProbes
from cd_lightning.probes.batch import ALL, StateBatch
from cd_lightning.report.naming import disambiguated
from cd_lightning.runs.cell_names import CellNames
from cd_lightning.runs.comparison import RunOrFolder
from cd_lightning.runs.files import folder_flags, read_run
from cd_lightning.runs.fitting import gathered_scores, with_fold_offsets
from cd_lightning.runs.layout import curve_columns
from cd_lightning.runs.plan import Context
from cd_lightning.runs.record import RunRecord, short
from cd_lightning.runs.settings import data_settings
from cd_lightning.runs.states import StateLoader
from cd_lightning.runs.trained import plan_test
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.metrics import measure_and_resample

if TYPE_CHECKING:
    from pandas import DataFrame

log = logging.getLogger(__name__)
_ENDS = [f"{name}_{end}" for name in TITLES for end in ("low", "high")]


@dataclass(frozen=True)
class _Run:
    name: str
    record: RunRecord
    probes: LayerProbes


@dataclass(frozen=True)
class _Spread:
    """Each feature's mean over some rows, and its sum of squares around that: [layers, width]."""

    rows: int
    mean: Tensor
    squares: Tensor

    @classmethod
    def of(cls, batch: StateBatch) -> "_Spread":
        def of_block(block: slice) -> "_Spread":
            variance, mean = torch.var_mean(batch.states[ALL, block].double(), 1, correction=0)
            rows = block.stop - block.start
            return cls(rows, mean, variance * rows)

        return reduce(cls.joined, map(of_block, batch.blocks()))

    def joined(self, other: "_Spread") -> "_Spread":
        """The spread of both sets of rows together."""
        rows = self.rows + other.rows
        shift = other.mean - self.mean
        between = shift.square() * self.rows * other.rows / rows
        mean = self.mean + shift * other.rows / rows
        return _Spread(rows, mean, self.squares + other.squares + between)


def transfer(
    runs: Sequence[RunOrFolder],
    output: str | os.PathLike[str] | None = None,
    *,
    device: str | torch.device | None = None,
    progress: bool = True,
    match_positive: bool = False,
    **options: Any,
) -> "DataFrame":
    """Scores each run's probes on each run's test rows, by probes that did not train on the row.

    Args:
        runs: Results or folders of `fit`, on one LLM and site.
        output: A folder for transfer.csv and the figures.
        device: For any states that the cache has lost.
        progress: Whether to show the progress of computing those.
        match_positive: Where two runs have two unlike labels each, take one's positive label for
            the other's.
        **options: Flags of the machine, such as `cache_dir`. By default the runs' own.

    Returns:
        transfer.csv: a row for each pair of runs and each layer.
    """
    from pandas import DataFrame

    pairs = transfer_pairs(runs, find_device(device), progress, options, match_positive)
    if output is not None:
        write_transfer(Path(output).expanduser(), pairs)
    return DataFrame(_columns(pairs)).astype(dict.fromkeys((*TITLES, "cosine", *_ENDS), float))


def transfer_pairs(
    given: Sequence[RunOrFolder],
    device: torch.device,
    progress: bool,
    options: dict[str, Any],
    match_positive: bool = False,
) -> list[Pair]:
    if unknown := options.keys() - {each.name for each in tagged(DataSettings, Tag.MACHINE)}:
        raise InputError(f"transfer has no option {min(unknown)}: the runs settle their states.")
    runs = _open_runs(given)
    pairs = dict[tuple[str, str], Pair]()
    spreads = {}
    if not match_positive:
        for tested, trained in permutations(runs, 2):
            _check_labels_match(tested, trained)
    with reusing_llms():
        for tested in runs:
            flags = tested.probes.trained.flags_for() | folder_flags(tested.record) | options
            context = Context(device, _rows_of(tested.record), progress=progress)
            loader = StateLoader(plan_test(data_settings(**flags), context, tested.probes.trained))
            batch = loader.test_batch()
            for trained in runs:
                pairs[trained.name, tested.name] = _score_pair(trained, tested, loader, batch)
            spreads[tested.name] = _Spread.of(batch)
    return [
        replace(pairs[trained.name, tested.name], cosine=_cosines(trained, tested, spreads))
        for trained in runs
        for tested in runs
    ]


def write_transfer(folder: Path, pairs: Sequence[Pair]) -> None:
    write_together(folder, transfer_pictures(pairs) | {"transfer.csv": as_csv(_columns(pairs))})


def _open_runs(given: Sequence[RunOrFolder]) -> list[_Run]:
    if isinstance(given, str | os.PathLike | RunRecord) or len(given) < 2:
        raise InputError("A transfer needs two or more runs. Pass a list of their folders.")
    records = [each if isinstance(each, RunRecord) else read_run(each, RunRecord) for each in given]
    first = records[0]
    for record in records:
        if record.folder is None:
            raise InputError("A transfer needs the runs' checkpoints. Pass root_dir to probe.")
        record.task.require_classes(
            f"{record.folder} is a regression. Score it with `test` instead."
        )
        if other := next(iter(differences(_state_space(record), _state_space(first))), None):
            raise InputError(
                f"{record.folder} has another {other} than {first.folder}, so their probes read "
                f"other states. Pass runs with the same {other}."
            )
        _class_places(record, first)
    _warn_of_other_states(records)
    names = [CellNames.read(Path(str(r.folder))).dataset or short(r.dataset) for r in records]
    names = disambiguated(names, [vars(record.settings) for record in records])
    # Rows in memory have no name of their own.
    folders = [{"": r.folder} if r.dataset == IN_MEMORY else {} for r in records]
    names = disambiguated(names, folders)
    if len(set(names)) < len(names):
        raise InputError("Two of the runs are the same. Pass each once.")
    return [
        _Run(n, r, LayerProbes.from_run(str(r.folder))) for n, r in zip(names, records, strict=True)
    ]


def _rows_of(record: RunRecord) -> InMemory:
    table = getattr(record, "rows_in_memory", None)
    if record.dataset == IN_MEMORY and table is None:
        raise InputError(
            f"The rows of {record.folder} were only in memory. Pass the Result that probe gave, "
            "and not its folder, or save the rows and probe their file."
        )
    return InMemory(table)


def _check_labels_match(tested: _Run, trained: _Run) -> None:
    """Refuses to match two runs' unlike labels by their order, if that is only alphabetical."""
    if match_labels(tested.record.classes, trained.record.classes):
        return
    for run in (tested, trained):
        chosen = run.probes.trained.row_flags.get("positive_label")
        if chosen is None and positive_of(run.record.classes) is None:
            raise InputError(
                f"{tested.name} has the labels {listed(tested.record.classes)}, and {trained.name} "
                f"has {listed(trained.record.classes)}, so it is unclear which go together. If "
                "they do in this order, pass --match_positive true. If not, fit one of them with "
                "its other label as --data.positive_label."
            )


def _state_space(record: RunRecord) -> dict[str, object]:
    """What runs must have in common for their probes to read each other's states."""
    weights = record.provenance.fingerprints.weights
    return {
        "LLM": weights,
        "quantization": record.settings.quantization,
        "site": record.settings.site,
    }


def _warn_of_other_states(records: Sequence[RunRecord]) -> None:
    """Warns if the runs extract states differently, which alone can make a probe fail."""
    first = values(records[0].settings, Tag.STATES, but=Tag.NAME)
    changed = {name for record in records for name in differences(first, vars(record.settings))}
    if flags := [f"--data.{name}" for name in first if name in changed]:
        log.warning(
            "Warning: The runs differ in %s, which alone can lower the scores between them. Fit "
            "them alike to compare their concepts.",
            " and ".join(flags),
        )


def _class_places(tested: RunRecord, trained: RunRecord) -> list[int]:
    """Each tested class's index among the trained classes. Two unlike pairs match in order."""
    places = match_labels(tested.classes, trained.classes)
    if len(set(places.values())) == len(tested.classes) == len(trained.classes):
        return [places[name] for name in tested.classes]
    if len(tested.classes) == len(trained.classes) == 2:
        is_swapped = any(tested.classes[place] != name for name, place in places.items())
        return [1, 0] if is_swapped else [0, 1]
    raise InputError(
        f"{tested.folder} has the labels {listed(tested.classes)}, and {trained.folder} has "
        f"{listed(trained.classes)}. Pass runs with the same labels."
    )


def _score_pair(trained: _Run, tested: _Run, loader: StateLoader, batch: StateBatch) -> Pair:
    plan = loader.plan
    info = trained.probes.trained
    places = torch.tensor(_class_places(tested.record, trained.record))
    unseen = frozenset(batch.ids)
    folds: dict[int, int] = {}
    if trained is not tested:  # A run's own folds know which probes have not seen a row.
        shared = overlap(info.seen, plan.split.test, plan.prompts)
        folds = shared.folds
        batch = batch.but(parts=torch.tensor([folds.get(row, -1) + 1 for row in batch.ids]))
        unseen = shared.unseen
    if len(match_labels(tested.record.classes, trained.record.classes)) < len(places):
        own = (trained.record.classes[at] for at in places)
        log.warning(
            "Warning: %s of %s were read as %s of %s.",
            listed(tested.record.classes),
            tested.name,
            listed(own),
            trained.name,
        )
    if seen := len(batch.ids) - len(unseen):
        log.warning(
            "Warning: %s of %s share a prompt or a group with the training rows of %s, and are "
            "not scored.",
            counted(seen, "test row"),
            tested.name,
            trained.name,
        )
    nothing: list[float | None] = [None] * trained.record.n_layers
    curves = {name: Curve(name, nothing) for name in TITLES}
    if unseen:
        scores = gathered_scores(trained.probes.stack, batch, loader.group)
        if folds:
            scores = with_fold_offsets(scores, trained.probes.stack, batch, loader.group, folds)
        scores = scores.only(unseen)
        in_folds = bool(batch.parts.any())
        scores = replace(scores, labels=places.numpy()[scores.labels], in_folds=in_folds)
        curves = measure_and_resample(scores, TITLES, tested.record.settings.seed)
    stored = {name: curve.stored() for name, curve in curves.items()}
    layer = trained.record.headline_layer
    return Pair(trained.name, tested.name, layer, len(unseen), stored, nothing)


def _cosines(first: _Run, second: _Run, spreads: Mapping[str, _Spread]) -> list[float | None]:
    """Each layer's cosine between two runs' weights, in units that no rescaled feature sways.

    A weight is multiplied by its feature's standard deviation on both runs' test rows. Otherwise a
    nearly constant feature, whose weight is huge, would decide the cosine alone.
    """
    if not (first.record.settings.kind.is_linear and second.record.settings.kind.is_linear):
        return [None] * first.record.n_layers
    deviations = spreads[first.name].joined(spreads[second.name]).squares.sqrt()[:, None]
    ours = first.record.weight.double() * deviations
    theirs = second.record.weight.double() * deviations
    places = _class_places(second.record, first.record)
    if len(places) > 2:
        ours = ours[:, places]
    elif places[1] == 0:  # A binary probe has one output, whose sign flips with the labels.
        ours = -ours
    return list(cosine_similarity(ours.flatten(1), theirs.flatten(1), eps=1e-30).tolist())


def _columns(pairs: Sequence[Pair]) -> dict[str, list[Cell]]:
    names = ("trained_on", "tested_on", "layer", *TITLES, "cosine", "n_test", *_ENDS)
    columns: dict[str, list[Cell]] = {name: [] for name in names}
    for pair in pairs:
        layers = len(pair.cosine)
        own: dict[str, Sequence[Cell]] = {"layer": range(layers), "cosine": pair.cosine}
        for curve in pair.curves.values():
            own |= curve_columns(curve)
        for name, cells in columns.items():
            cells += own.get(name) or [getattr(pair, name, None)] * layers
    return columns
