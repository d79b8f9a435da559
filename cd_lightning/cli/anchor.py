"""`cd-lightning anchor`: ranks datasets by how well an LLM answers their questions."""

from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from cd_lightning.base.devices import find_device
from cd_lightning.cli.arguments import parser_for
from cd_lightning.cli.help import answer_help
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, names
from cd_lightning.config.settings import DataSettings
from cd_lightning.datamodule import LOADER_OPTIONS, HiddenStateDataModule
from cd_lightning.experiments.paper.anchor.ranking import rank_datasets
from cd_lightning.experiments.paper.anchor.settings import KEY, AnchorSettings
from cd_lightning.experiments.paper.published import TABLE_5
from cd_lightning.runs.settings import data_settings
from cd_lightning.trainer import set_up_logging

DEFAULT_LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ONLY_FOR_PROBES = (
    *("site", "span", "span_start_column", "occurrence", "pooling", "chat_template"),
    *("max_new_tokens", "stop", "random_weights", "memory_gb"),
    *("reference_column", "reference_separator", "choices_column", "grader"),
    *names(DataSettings, Tag.SPLIT),
)


def run(args: list[str]) -> None:
    set_up_logging()
    parser = _parser()
    answer_help("anchor", parser, args)
    asked = parser.parse_args(args)
    if asked.datasets and asked.data.dataset:
        raise InputError("Pass either --datasets or --data.dataset.")
    if asked.endpoint and not asked.data.llm:
        raise InputError("--endpoint needs the model's name there. Pass it as --data.llm.")
    given: list[str] = []
    for name in asked.datasets or [asked.data.dataset or DataSettings.dataset]:
        given += TABLE_5 if name == "paper" else [name]
    flags = asked.data.as_dict() | {"llm": asked.data.llm or DEFAULT_LLM}
    datasets = [data_settings(**flags | {"dataset": name}) for name in dict.fromkeys(given)]
    logs = Path(asked.root_dir, "lightning_logs").expanduser()
    settings = AnchorSettings.of(asked.as_dict())
    rank_datasets(datasets, settings, find_device(asked.device), logs, asked.runs)


def _parser() -> ArgumentParser:
    parser = parser_for("anchor")
    add = parser.add_argument
    add("--datasets", nargs="+", help="Several datasets. The name paper stands for nine.")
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
    add("--workers", type=int, help=f"Requests at a time. By default {AnchorSettings.workers}.")
    add("--device", type=str, help="Of a local LLM. By default a GPU, if there is one.")
    add("--root_dir", type=str, default=".", help="The folder of lightning_logs.")
    skipped: set[str | int] = {"llm", "dataset", *_ONLY_FOR_PROBES, *LOADER_OPTIONS}
    parser.add_class_arguments(HiddenStateDataModule, "data", skip=skipped, instantiate=False)
    add("--data.llm", type=str, help=f"A name or a folder. By default {DEFAULT_LLM}.")
    add("--data.dataset", type=str, help="A file, or a name in the catalogue, as in fit.")
    return parser
