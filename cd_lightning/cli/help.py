"""`--help` for the commands with many flags: a short page, and any part in full on request."""

import argparse
import re
import textwrap
from collections.abc import Sequence

from cd_lightning.config.errors import InputError
from cd_lightning.config.wording import suggestion

WIDTH = 80
_MARGIN = 26
_OF_ROWS = ("data.dataset", "data.template", "data.text_column")
_OF_LABELS = ("data.label_column", "data.group_column")
_OF_TRAINING = ("config", "data.llm", *_OF_ROWS, *_OF_LABELS, "data.folds", "data.answers")
MAIN_FLAGS = {
    "fit": (*_OF_TRAINING, "data.reference_column", "data.span"),
    "trace": (*_OF_TRAINING, "data.rename", "output"),
    "test": ("ckpt_path", *_OF_ROWS, *_OF_LABELS),
    "predict": (
        "ckpt_path",
        *_OF_ROWS,
        "layer",
        "false_positive_rate",
        "negatives",
        "window",
        "page",
        "data.positive_label",
        "output",
    ),
    "anchor": ("data.llm", "data.dataset", "datasets", "answers", "runs", "endpoint"),
}
"""The flags that a command's short page explains. It names the others."""


def answer_help(command: str, parser: argparse.ArgumentParser, args: Sequence[str]) -> None:
    """If the arguments ask for help, prints it and exits. The word after `--help` is a topic."""
    at = next((at for at, arg in enumerate(args) if arg in ("-h", "--help")), None)
    if at is None:
        return
    # argparse has no public list of a parser's flags.
    flags = {each.dest: each for each in parser._actions if each.help != argparse.SUPPRESS}
    if "config" in flags:
        flags["config"].help = "A YAML file of flags, or a built-in one's name, such as agreement."
    topic = args[at + 1].lstrip("-") if args[at + 1 :] else ""
    if topic:
        _print_topic(parser, flags, topic)
    else:
        print(_short_page(parser, flags, MAIN_FLAGS[command]))
    parser.exit()


def _short_page(
    parser: argparse.ArgumentParser, flags: dict[str, argparse.Action], main: Sequence[str]
) -> str:
    lines = [_wrapped(f"usage: {parser.usage}", 7), "", str(parser.description), ""]
    for name, action in flags.items():
        if name in main:
            first_sentence = re.split(r"(?<=\w\.) (?=[A-Z])", str(action.help))[0]
            lines.append(_wrapped(f"  --{name}".ljust(_MARGIN) + first_sentence, _MARGIN))
    further: dict[str, list[str]] = {}
    for name in flags:
        section, _, own = name.rpartition(".")
        is_section = name in ("data", "model", "trainer")
        if name not in (*main, "help") and not is_section and section in ("", "data", "model"):
            further.setdefault(section, []).append(own)
    lines += ["", "Further flags:"]
    for section, names in further.items():
        prefix = f"--{section}.*" if section else "--*"
        lines.append(_wrapped(f"  {prefix:11}{', '.join(names)}", 13))
    sections = dict.fromkeys(name.partition(".")[0] for name in flags if "." in name)
    more = f"`--help NAME` explains a flag, or a section: {', '.join(sections)} or all."
    return "\n".join([*lines, "", _wrapped(more, 0)])


def _print_topic(
    parser: argparse.ArgumentParser, flags: dict[str, argparse.Action], topic: str
) -> None:
    """Prints the parser's own help, for the flags whose names have `topic` as a part."""
    wanted = [name for name in flags if topic == "all" or f".{topic}." in f".{name}."]
    if not wanted:
        hint = suggestion(topic, flags) or " `--help` lists them."
        raise InputError(f"{parser.prog} has no flag --{topic}.{hint}")
    for action in parser._actions:
        if action.dest not in wanted:
            action.help = argparse.SUPPRESS
    parser.print_help()


def _wrapped(text: str, indent: int) -> str:
    return textwrap.fill(text, WIDTH, subsequent_indent=" " * indent, break_on_hyphens=False)
