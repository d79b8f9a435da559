"""Runs a sweep's cells one after another, and prints the progress."""

import json
import re
import time
import traceback
from argparse import ArgumentError
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import yaml

from cd_lightning.cli.anchor import ANCHOR_FLAGS, anchor_settings
from cd_lightning.cli.lightning_cli import ConceptDepthCLI, worded_errors
from cd_lightning.config.errors import InputError, LostRankError, described
from cd_lightning.config.settings import DataSettings
from cd_lightning.config.wording import counted, size_in_words
from cd_lightning.experiments.grid import Cell
from cd_lightning.experiments.sweep import AnchorCell, FitCell, Preview
from cd_lightning.experiments.trainer_defaults import rank
from cd_lightning.llm.saved import reusing_llms
from cd_lightning.reporting import terminal
from cd_lightning.tasks import task_for


class Sweep:
    """A loop over cells that share a loaded LLM. Every rank runs each cell, and rank 0 prints."""

    def __init__(self, name: str, cells: Sequence[Cell], extra: list[str]) -> None:
        self._name = name
        self._cells = cells
        self._extra_flags = extra
        self._failures: dict[str, str] = {}

    def check_flags(self) -> None:
        """Checks every value of every flag up front, so that a typo fails before any cell runs."""
        checked: set[str] = set()
        for cell in self._cells:
            settings = {
                repr((cell.is_anchor, flag, value))
                for flag, value in cell.flags.items()
                if flag != "data.llm"
            }
            if not settings <= checked:
                checked |= settings
                try:
                    self._prepare(cell)
                except InputError as error:
                    raise InputError(f"In the cell {cell.name}: {error}") from error

    def run(self) -> None:
        folder = None
        with reusing_llms():
            for number, cell in enumerate(self._cells, 1):
                _say(f"[{number}/{len(self._cells)}] {cell.name}")
                started = time.perf_counter()
                job = None
                try:
                    job = self._prepare(cell)
                    if isinstance(job, FitCell):
                        job.data.companions = self._companions(number, job.data.settings)
                    with worded_errors():
                        summary, is_new = job.run()
                except Exception as error:
                    if job and job.trainer.world_size > 1 and not _leaves_ranks_in_step(error):
                        raise
                    _say(f"  failed: {self._record_failure(cell, error)}")
                    continue
                took = f"{time.perf_counter() - started:.0f} s" if is_new else "done before"
                folder = job.folder.parents[2]
                _say(f"  {summary} ({took})")
                if not is_new and rank() == 0 and isinstance(job, FitCell):
                    _say_earlier_defaults(job)
        done = len(self._cells) - len(self._failures)
        where = f", in {folder}" if folder else ""
        _say(f"{done} of {counted(len(self._cells), 'cell')} done{where}")
        self._raise_failures()

    def preview(self) -> None:
        """Prints each cell's prompts, tokens and disk space, for --dry_run."""
        width = max([4, *(len(cell.name) for cell in self._cells)])
        _say(f"{'cell':<{width}}  {'prompts':>8}  {'tokens':>11}  {'disk':>8}")
        left: dict[object, Preview] = {}
        for cell in self._cells:
            try:
                preview = self._prepare(cell).preview()
            except Exception as error:
                _say(f"{cell.name:<{width}}  cannot be planned")
                self._record_failure(cell, error)
                continue
            if not preview.is_done:
                left[preview.work_key] = preview
            counts = f"{preview.prompts:8,}  {preview.tokens:11,}  {size_in_words(preview.size):>8}"
            _say(f"{cell.name:<{width}}  {counts}{'  done' if preview.is_done else ''}")
        tokens = sum(preview.tokens for preview in left.values())
        size = sum(preview.size for preview in left.values())
        _say(f"Left, with an empty cache: {tokens:,} tokens, and {size_in_words(size)} of states")
        self._raise_failures()

    def _prepare(self, cell: Cell) -> FitCell | AnchorCell:
        """Parses and checks a cell's flags. Flags on the command line override the file's."""
        # A dataset's `answers` are meant for its anchors, so its other cells ignore them.
        anchor_names = ANCHOR_FLAGS if cell.is_anchor else ("answers",)
        anchor_flags = {name: value for name, value in cell.flags.items() if name in anchor_names}
        fit_flags = {name: value for name, value in cell.flags.items() if name not in anchor_names}
        args = ["--config", json.dumps(fit_flags, default=str), *self._extra_flags]
        try:
            with worded_errors():
                cli = ConceptDepthCLI("fit", args, exit_on_error=False)
            anchor = anchor_settings(anchor_flags) if cell.is_anchor else None
        except ArgumentError as error:
            raise InputError(str(error)) from error
        task_for(cli.datamodule.settings).with_defaults(cli.model.settings)
        if cli.config.ckpt_path is not None:
            raise InputError("A sweep resumes by itself. Leave out --ckpt_path.")
        if re.search("spawn|fork|notebook", str(cli.config.trainer.strategy)):
            raise InputError("This strategy would load the LLM for each cell anew. Use ddp.")
        folder = Path(cli.trainer.default_root_dir, "lightning_logs", self._name, cell.name)
        if anchor is not None:
            return AnchorCell(cell, folder, cli.trainer, cli.datamodule.settings, anchor)
        config = yaml.safe_load(cli.config_text())
        return FitCell(
            cell, folder, cli.trainer, cli.model, cli.datamodule, config, cli.under_earlier_defaults
        )

    def _companions(self, number: int, settings: DataSettings) -> list[DataSettings]:
        """The settings of later cells that read the prompts of cell `number` at another place.

        `number` counts from 1.
        """
        cell = self._cells[number - 1]
        defaults = {name: getattr(DataSettings, name) for name in cell.read_flags}
        companions = []
        for other in self._cells[number:]:
            if other.read_flags != cell.read_flags and other.prompts_key == cell.prompts_key:
                with suppress(InputError):
                    companions.append(replace(settings, **defaults | other.read_flags))
        return companions

    def _record_failure(self, cell: Cell, error: Exception) -> str:
        if isinstance(error, InputError):
            reason = str(error)
        else:
            traceback.print_exception(error)
            reason = described(error)
        self._failures[cell.name] = reason
        return reason

    def _raise_failures(self) -> None:
        """Raises if a cell failed: only on rank 0, which Lightning kills if another rank fails."""
        if self._failures and rank() == 0:
            lines = [f"  {name}: {why}" for name, why in self._failures.items()]
            raise InputError("\n".join([f"{counted(len(lines), 'cell')} failed:", *lines]))


def _leaves_ranks_in_step(error: Exception) -> bool:
    """Whether all ranks can go on to the next cell, and wait at no other collective call."""
    return isinstance(error, InputError) and not isinstance(error, LostRankError)


def _say_earlier_defaults(job: FitCell) -> None:
    if flags := job.flags_from_earlier_defaults():
        _say(f"  It keeps an earlier release's defaults: {' '.join(flags)}")


def _say(line: str) -> None:
    if rank() == 0:
        terminal.show([line])
