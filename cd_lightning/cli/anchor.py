"""`cd-lightning anchor`: ranks datasets by how well an LLM answers their questions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from cd_lightning.base.devices import find_device
from cd_lightning.cli.arguments import parser_for
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, tagged
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import aligned, shown
from cd_lightning.datamodule import HiddenStateDataModule
from cd_lightning.experiments.anchor.evaluation import AnchorEvaluation, AnchorSettings
from cd_lightning.experiments.anchor.hosted import KEY, Endpoint
from cd_lightning.experiments.trainer_defaults import set_up_logging
from cd_lightning.llm.saved import reusing_llms
from cd_lightning.reporting import terminal
from cd_lightning.reporting.study import difficulty, paper
from cd_lightning.reporting.study.collecting import collect
from cd_lightning.runs.anchors import Anchor, write_anchor
from cd_lightning.runs.files import claim_version

DEFAULT_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANCHOR_FLAGS = ("answers", "endpoint", "request", "workers")


def run(args: list[str]) -> None:
    set_up_logging()
    asked = _parser().parse_args(args)
    if asked.datasets and asked.data.dataset:
        raise InputError("Pass either --datasets or --data.dataset.")
    if asked.endpoint and not asked.data.llm:
        raise InputError("--endpoint needs the model's name there. Pass it as --data.llm.")
    given = asked.datasets or [asked.data.dataset or DataSettings.dataset]
    names = [name for each in given for name in (paper.TABLE_5 if each == "paper" else [each])]
    device, flags = find_device(asked.device), asked.data.as_dict()
    if asked.runs:
        collect(asked.runs)  # Like the datasets, checked before anything is paid for.
    flags["llm"] = flags["llm"] or DEFAULT_LLM
    evaluations = [
        AnchorEvaluation(DataSettings(**flags | {"dataset": name}), _settings(asked), device)
        for name in dict.fromkeys(names)
    ]
    logs, done = Path(asked.root_dir, "lightning_logs").expanduser(), {}
    with reusing_llms():
        for evaluation in evaluations:
            anchor, answers = evaluation.run()
            folder = logs / f"version_{claim_version(logs)}"
            write_anchor(folder, anchor, answers)
            done[folder] = anchor
    terminal.show(_summary(done))
    if asked.runs:
        table = difficulty.correlations(collect([*asked.runs, *done]))
        terminal.show(["", *terminal.wrapped([table.caption]), "", *table.as_text()])


def anchor_settings(flags: Mapping[str, Any]) -> AnchorSettings:
    """The settings that a sweep's file gives to an anchor."""
    return _settings(_parser(exit_on_error=False).parse_object(dict(flags)))


def _settings(asked: Namespace) -> AnchorSettings:
    hosted = {name: asked[name] for name in ("request", "workers") if asked[name] is not None}
    if asked.endpoint is None and hosted:
        raise InputError(f"--{next(iter(hosted))} is for a hosted LLM. Pass its --endpoint too.")
    endpoint = None if asked.endpoint is None else Endpoint(asked.endpoint, **hosted)
    return AnchorSettings(asked.answers, endpoint)


def _parser(exit_on_error: bool = True) -> ArgumentParser:
    parser = parser_for("anchor", exit_on_error=exit_on_error)
    add = parser.add_argument
    add("--datasets", nargs="+", help="Several, in place of --data.dataset. paper is its nine.")
    add("--answers", nargs="+", metavar="LABEL=WORD", help="By default the labels' own names.")
    add("--runs", nargs="+", metavar="FOLDER", help="Runs of fit, to correlate with.")
    add("--endpoint", type=str, help=f"An OpenAI-compatible address. The key is read from {KEY}.")
    add(
        "--request",
        type=dict[str, Any],
        help="The fields of each request. By default temperature 0 and max_tokens 16.",
    )
    add("--workers", type=int, help=f"Requests at a time. By default {Endpoint.workers}.")
    add("--device", type=str, help="Of a local LLM. By default a GPU, if there is one.")
    add("--root_dir", type=str, default=".", help="The folder of lightning_logs.")
    unused = tagged(DataSettings, Tag.PROBING | Tag.SPLIT)
    skipped: set[str | int] = {"llm", "dataset", *(each.name for each in unused)}
    parser.add_class_arguments(HiddenStateDataModule, "data", skip=skipped, instantiate=False)
    add("--data.llm", type=str, help=f"A name or a folder. By default {DEFAULT_LLM}.")
    add("--data.dataset", type=str, help="As in fit.")
    return parser


def _summary(done: Mapping[Path, Anchor]) -> list[str]:
    """The anchors' table, with the hardest dataset first, as in the paper's table 2."""
    header = ("dataset", "folder", "rows", "unreadable", "majority", "accuracy", "95% interval")
    rows: list[tuple[str, ...]] = [(*header, "AUC", "paper")]
    warnings = []
    for folder, each in sorted(done.items(), key=lambda pair: pair[1].accuracy):
        name, theirs = shown(each.source.dataset), paper.mean_accuracy(each.source.dataset)
        rows.append(
            (
                name,
                folder.name,
                *(f"{count:,}" for count in (each.n_rows, each.n_unreadable)),
                *(f"{share:.3f}" for share in (each.majority, each.accuracy)),
                "{:.3f} to {:.3f}".format(*each.interval),
                *("" if value is None else f"{value:.3f}" for value in (each.auc, theirs)),
            )
        )
        warnings += [f"Warning ({name}): {notice.message}" for notice in each.warnings]
    asked = sum(each.n_asked for each in done.values())
    end = f"Asked {asked:,} new questions. The results are in {folder.parent}."
    return [*aligned(rows, "<<"), "", *terminal.wrapped(warnings), end]
