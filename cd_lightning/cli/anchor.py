"""`cd-lightning anchor`: ranks datasets by how well an LLM answers their questions."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser, Namespace

from cd_lightning.base.devices import find_device
from cd_lightning.cli.arguments import parser_for
from cd_lightning.cli.help import answer_help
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
    parser = _parser()
    answer_help("anchor", parser, args)
    parsed = parser.parse_args(args)
    if parsed.datasets and parsed.data.dataset:
        raise InputError("Pass either --datasets or --data.dataset.")
    if parsed.endpoint and not parsed.data.llm:
        raise InputError("--endpoint needs the model's name there. Pass it as --data.llm.")
    device = find_device(parsed.device)
    flags = parsed.data.as_dict()
    if parsed.runs:
        collect(parsed.runs)  # A wrong folder must fail before any request is paid for.
    flags["llm"] = flags["llm"] or DEFAULT_LLM
    evaluations = [
        AnchorEvaluation(DataSettings(**flags | {"dataset": name}), _settings(parsed), device)
        for name in _dataset_names(parsed)
    ]
    logs = Path(parsed.root_dir, "lightning_logs").expanduser()
    anchors = {}
    with reusing_llms():
        for evaluation in evaluations:
            anchor, answers = evaluation.run()
            folder = logs / f"version_{claim_version(logs)}"
            write_anchor(folder, anchor, answers)
            anchors[folder] = anchor
    terminal.show(_summary(anchors))
    if parsed.runs:
        table = difficulty.correlations(collect([*parsed.runs, *anchors]))
        terminal.show(["", *terminal.wrapped([table.caption]), "", *table.as_text()])


def anchor_settings(flags: Mapping[str, Any]) -> AnchorSettings:
    """The settings that a sweep's file gives to an anchor."""
    return _settings(_parser(exit_on_error=False).parse_object(dict(flags)))


def _dataset_names(parsed: Namespace) -> list[str]:
    """The datasets to ask about, each once. "paper" stands for the paper's nine."""
    names: list[str] = []
    for name in parsed.datasets or [parsed.data.dataset or DataSettings.dataset]:
        names += list(paper.TABLE_5) if name == "paper" else [name]
    return list(dict.fromkeys(names))


def _settings(parsed: Namespace) -> AnchorSettings:
    hosted = {name: parsed[name] for name in ("request", "workers") if parsed[name] is not None}
    if parsed.endpoint is None and hosted:
        raise InputError(f"--{next(iter(hosted))} is for a hosted LLM. Pass its --endpoint too.")
    endpoint = None if parsed.endpoint is None else Endpoint(parsed.endpoint, **hosted)
    return AnchorSettings(parsed.answers, endpoint)


def _parser(exit_on_error: bool = True) -> ArgumentParser:
    parser = parser_for("anchor", exit_on_error=exit_on_error)
    add = parser.add_argument
    add("--datasets", nargs="+", help="Several, in place of --data.dataset. paper is its nine.")
    add(
        "--answers",
        nargs="+",
        metavar="LABEL=WORD",
        help="The word that stands for each label. By default its own name.",
    )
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
    add("--data.dataset", type=str, help="A file, or a name in the catalogue, as in fit.")
    return parser


def _summary(anchors: Mapping[Path, Anchor]) -> list[str]:
    """The anchors' table, with the hardest dataset first, as in the paper's table 2."""
    header = ("dataset", "folder", "rows", "unreadable", "majority", "accuracy", "95% interval")
    rows: list[tuple[str, ...]] = [(*header, "AUC", "paper")]
    warnings = []
    for folder, each in sorted(anchors.items(), key=lambda pair: pair[1].accuracy):
        name = shown(each.source.dataset)
        in_paper = paper.mean_accuracy(each.source.dataset)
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
    n_asked = sum(each.n_asked for each in anchors.values())
    logs = next(iter(anchors)).parent
    end = f"Asked {n_asked:,} new questions. The results are in {logs}."
    return [*aligned(rows, "<<"), "", *terminal.wrapped(warnings), end]
