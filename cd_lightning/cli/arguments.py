"""The commands, their parsers, and `--config`."""

import os
import re
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser

from cd_lightning.config.errors import InputError

CONFIG_FLAGS = ("-c", "--config")
COMMANDS = {
    "fit": (
        "Train a probe on every layer of a model, and plot the scores.",
        "[--config FILE] [--FLAG VALUE ...]",
    ),
    "trace": (
        "Patch activations, to find the tokens, layers and heads behind an answer.",
        "[--config FILE] [--output FOLDER] [--FLAG VALUE ...]",
    ),
    "test": (
        "Score a run's probes on another dataset.",
        "--ckpt_path RUN [--data.dataset OTHER] [--FLAG VALUE ...]",
    ),
    "predict": (
        "Apply a run's probe to new rows, and write their probabilities.",
        "--ckpt_path RUN --data.dataset NEW [--layer N] [--output FILE] [--FLAG VALUE ...]",
    ),
    "sweep": (
        "Run `fit` for every model, dataset and variant that a file names.",
        "--config FILE [--name NAME] [--slice I/N] [--dry_run] [--FLAG VALUE ...]",
    ),
    "anchor": (
        "Ask a model each row's question, to rank datasets by difficulty.",
        "[--data.llm LLM] [--datasets NAME ...] [--FLAG VALUE ...]",
    ),
    "report": (
        "Make a web page, figures and tables from folders of runs.",
        "[FOLDER ...] [--output FOLDER] [--project RUN]",
    ),
    "compare": (
        "Compare the depths of two runs on the same rows, with intervals.",
        "RUN_A RUN_B [--json]",
    ),
    "transfer": (
        "Score each run's probes on each run's test rows.",
        "RUN RUN ... [--output FOLDER]",
    ),
    "cache": (
        "List the cached hidden states with their sizes, or remove some.",
        "[list | remove ID_OR_LLM ... | remove --all] [--data.cache_dir FOLDER]",
    ),
}
"""Each command's summary and usage. Its code is the function `run` in the module of that name."""
_DESCRIPTION = "Find the layer at which a language model grasps a concept."
_PACKAGE = Path(__file__).parent.parent


def shipped() -> dict[str, Path]:
    """The configs that come with the package: inside a wheel, or beside a checkout."""
    inside = _PACKAGE / "configs"
    folder = inside if inside.is_dir() else _PACKAGE.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_config(given: str) -> str:
    """The path of a config: the user's file, or else the shipped one of that name."""
    named = re.fullmatch(r"(?:configs/)?([\w-]+)(?:\.yaml)?", given)
    if os.path.isfile(given) or named is None:
        return given
    if named[1] not in shipped():
        raise InputError(
            f"There is no config {given}. --config takes a file, or one of: {', '.join(shipped())}."
        )
    return str(shipped()[named[1]])


def parser_for(command: str) -> ArgumentParser:
    return ArgumentParser(**about(command), allow_abbrev=False)


def about(command: str) -> dict[str, Any]:
    """What a command's parser says of it in --help."""
    summary, usage = COMMANDS[command]
    name = f"cd-lightning {command}"
    return {"prog": name, "usage": f"{name} {usage} [--help]", "description": summary}


def split_command(args: list[str]) -> tuple[str, list[str]]:
    """The command, which must come first, and its arguments."""
    if not args or args[0] not in COMMANDS:
        if args and args[0].partition("=")[0] in CONFIG_FLAGS:
            raise InputError(
                "Pass --config after the command, as in: cd-lightning fit --config FILE"
            )
        parser = ArgumentParser(prog="cd-lightning", description=_DESCRIPTION)
        subcommands = parser.add_subcommands()
        for name, (summary, _usage) in COMMANDS.items():
            subcommands.add_subcommand(name, ArgumentParser(), help=summary)
        parser.parse_args(args[:1])  # Prints the help or the error, and exits.
    return args[0], args[1:]
