"""The anchor's flags, which a sweep takes too, and its course on the command line."""

import inspect
from argparse import ArgumentError
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from cd_lightning.anchoring.asking import Asking, Interview
from cd_lightning.anchoring.hosted import KEY, Endpoint
from cd_lightning.base.devices import find_device
from cd_lightning.base.errors import InputError
from cd_lightning.base.words import aligned, shown
from cd_lightning.cli.anchor import SUMMARY
from cd_lightning.datamodule import HiddenStateDataModule
from cd_lightning.harness.quiet import set_up_logging
from cd_lightning.llm.origin import keeping_llms
from cd_lightning.reporting import terminal
from cd_lightning.reporting.anchors import Anchor, write_anchor
from cd_lightning.reporting.files import claim_version
from cd_lightning.reporting.study import difficulty, paper
from cd_lightning.reporting.study.collecting import collect

DEFAULT_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
OWN_FLAGS = ("answers", "endpoint", "request", "workers")
_OF_PROBES = {"site", "pooling", "chat_template", "random_weights", "memory_gb"}
_OF_SPLITS = {"test_size", "group_column", "split_column", "folds"}


def run(args: list[str]) -> None:
    set_up_logging()
    asked = _parser().parse_args(args)
    if asked.datasets and asked.data.dataset:
        raise InputError("Pass either --datasets or --data.dataset.")
    if asked.endpoint and not asked.data.llm:
        raise InputError("--endpoint needs the model's name there. Pass it as --data.llm.")
    usual = inspect.signature(HiddenStateDataModule).parameters["dataset"].default
    given = asked.datasets or [asked.data.dataset or usual]
    names = [name for each in given for name in (paper.TABLE_5 if each == "paper" else [each])]
    device, flags = find_device(asked.device), asked.data.as_dict()
    if asked.runs:
        collect(asked.runs)  # Like the datasets, checked before anything is paid for.
    interviews = []
    for name in dict.fromkeys(names):
        data = HiddenStateDataModule(
            **flags | {"llm": flags["llm"] or DEFAULT_LLM, "dataset": name}
        )
        interviews.append(Interview(data.llm_options, data.data_options, _asking(asked), device))
    logs, done = Path(asked.root_dir, "lightning_logs").expanduser(), {}
    with keeping_llms():
        for interview in interviews:
            anchor, answers = interview.hold()
            folder = logs / f"version_{claim_version(logs)}"
            write_anchor(folder, anchor, answers)
            done[folder] = anchor
    terminal.show(_summary(done))
    if asked.runs:
        table = difficulty.correlations(collect([*asked.runs, *done]))
        terminal.show(["", *terminal.wrapped([table.caption]), "", *table.as_text()])


def asking_of(flags: Mapping[str, Any]) -> Asking:
    """From a sweep's file."""
    try:
        return _asking(_parser(exit_on_error=False).parse_object(dict(flags)))
    except ArgumentError as error:
        raise InputError(str(error)) from error


def _asking(asked: Namespace) -> Asking:
    hosted = {name: asked[name] for name in ("request", "workers") if asked[name] is not None}
    if asked.endpoint is None and hosted:
        raise InputError(f"--{next(iter(hosted))} is for a hosted LLM. Pass its --endpoint too.")
    endpoint = None if asked.endpoint is None else Endpoint(asked.endpoint, **hosted)
    return Asking(asked.answers, endpoint)


def _parser(exit_on_error: bool = True) -> ArgumentParser:
    parser = ArgumentParser(
        prog="cd-lightning anchor",
        usage="cd-lightning anchor [--data.llm LLM] [--datasets NAME ...] [--FLAG VALUE ...]",
        description=SUMMARY,
        exit_on_error=exit_on_error,
    )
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
    skipped: set[str | int] = {"llm", "dataset", *_OF_PROBES, *_OF_SPLITS}
    parser.add_class_arguments(HiddenStateDataModule, "data", skip=skipped, instantiate=False)
    add("--data.llm", type=str, help=f"A name or a folder. By default {DEFAULT_LLM}.")
    add("--data.dataset", type=str, help="As in fit.")
    return parser


def _summary(done: Mapping[Path, Anchor]) -> list[str]:
    """The hardest dataset comes first, as in the paper's table 2."""
    header = ("dataset", "folder", "rows", "unreadable", "majority", "accuracy", "95% interval")
    rows: list[tuple[str, ...]] = [(*header, "AUC", "paper")]
    doubts = []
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
        doubts += [f"Warning ({name}): {notice.message}" for notice in each.warnings]
    asked = sum(each.n_asked for each in done.values())
    end = f"Asked {asked:,} new questions. The results are in {folder.parent}."
    return [*aligned(rows, "<<"), "", *terminal.wrapped(doubts), end]
