"""Asks an LLM about several datasets, and ranks them by how well it answers."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import aligned, shown
from cd_lightning.experiments.paper import difficulty, published
from cd_lightning.experiments.paper.anchor.evaluation import AnchorEvaluation
from cd_lightning.experiments.paper.anchor.record import Anchor, write_anchor
from cd_lightning.experiments.paper.anchor.settings import AnchorSettings
from cd_lightning.llm.saved import reusing_llms
from cd_lightning.report.collecting import collect
from cd_lightning.runs import terminal
from cd_lightning.runs.files import new_folder


def rank_datasets(
    datasets: Sequence[DataSettings],
    settings: AnchorSettings,
    device: torch.device,
    logs: Path,
    runs: Sequence[str] | None,
) -> None:
    """Writes each dataset's anchor to a new folder of `logs`, and prints the ranking.

    With `runs`, folders of `fit`, it also prints the rank correlations with their probes.
    """
    # All input is checked before any request is paid for.
    if runs:
        collect(runs)
    evaluations = [AnchorEvaluation(data, settings, device) for data in datasets]
    anchors = {}
    with reusing_llms():
        for evaluation in evaluations:
            anchor, answers = evaluation.run()
            folder = new_folder(logs)
            write_anchor(folder, anchor, answers)
            anchors[folder] = anchor
    n_asked = sum(each.n_asked for each in anchors.values())
    terminal.show(
        [*_summary(anchors), f"Asked {n_asked:,} new questions. The results are in {logs}."]
    )
    if runs:
        table = difficulty.correlations(collect([*runs, *anchors])).for_reading()
        terminal.show(["", *terminal.wrapped([table.caption]), "", *table.as_text()])


def _summary(anchors: Mapping[Path, Anchor]) -> list[str]:
    """The anchors' table, with the hardest dataset first, as in the paper's table 2."""
    header = ("dataset", "folder", "rows", "unreadable", "majority", "accuracy", "95% interval")
    rows: list[tuple[str, ...]] = [(*header, "AUC", "paper")]
    warnings = []
    for folder, each in sorted(anchors.items(), key=lambda pair: pair[1].accuracy):
        name = shown(each.source.dataset)
        in_paper = published.mean_accuracy(each.source.dataset)
        rows.append(
            (
                name,
                folder.name,
                *(f"{count:,}" for count in (each.n_rows, each.n_unreadable)),
                *(f"{share:.3f}" for share in (each.majority, each.accuracy)),
                "{:.3f} to {:.3f}".format(*each.interval),
                *("" if value is None else f"{value:.3f}" for value in (each.auc, in_paper)),
            )
        )
        warnings += [f"Warning ({name}): {notice.message}" for notice in each.warnings]
    return [*aligned(rows, "<<"), "", *terminal.wrapped(warnings)]
