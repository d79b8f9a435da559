"""Runs a sweep's cells one after another, and prints the progress."""

import re
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from cd_lightning.config.errors import InputError, LostRankError, described
from cd_lightning.config.wording import counted, size_in_words
from cd_lightning.experiments.paper.anchor.settings import AnchorSettings
from cd_lightning.experiments.sweep.cells import AnchorCell, Fit, FitCell, Preview
from cd_lightning.experiments.sweep.grid import Cell, Flags, companions
from cd_lightning.llm.saved import reusing_llms
from cd_lightning.runs import terminal
from cd_lightning.runs.files import CONFIG
from cd_lightning.runs.migrations import defaults_of
from cd_lightning.tasks import task_for
from cd_lightning.trainer import rank


class Sweep:
    """A loop over cells that share a loaded LLM. Every rank runs each cell, and rank 0 prints.

    `parse` makes a `fit` of a cell's flags.
    """

    def __init__(self, name: str, cells: Sequence[Cell], parse: Callable[[Flags], Fit]) -> None:
        self._name = name
        self._cells = cells
        self._parse = parse
        self._failures: list[str] = []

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
        where = ""
        with reusing_llms():
            for number, cell in enumerate(self._cells, 1):
                _say(f"[{number}/{len(self._cells)}] {cell.name}")
                started = time.perf_counter()
                job = None
                try:
                    job = self._prepare(cell)
                    data = job.fit.datamodule
                    data.companions = companions(cell, data.settings, self._cells[number:])
                    summary, is_new = job.run()
                except Exception as error:
                    # After any other error, the ranks may wait at different collective calls.
                    in_step = isinstance(error, InputError) and not isinstance(error, LostRankError)
                    if job and job.fit.trainer.world_size > 1 and not in_step:
                        raise
                    _say(f"  failed: {self._record_failure(cell, error)}")
                    continue
                took = f"{time.perf_counter() - started:.0f} s" if is_new else "done before"
                where = f", in {job.folder.parents[2]}"
                _say(f"  {summary} ({took})")
        done = len(self._cells) - len(self._failures)
        _say(f"{done} of {counted(len(self._cells), 'run')} done{where}")
        self._raise_failures()

    def preview(self) -> None:
        """Prints each cell's prompts, tokens and disk space, for --dry_run."""
        width = max([4, *(len(cell.name) for cell in self._cells)])
        _say(f"{'cell':<{width}}  {'prompts':>8}  {'tokens':>11}  {'disk':>8}")
        left: dict[object, Preview] = {}
        for cell in self._cells:
            name = cell.name.ljust(width)
            try:
                preview = self._prepare(cell).preview()
            except Exception as error:
                _say(f"{name}  cannot be planned")
                self._record_failure(cell, error)
                continue
            if not preview.is_done:
                left[preview.work_key] = preview
            counts = f"{preview.prompts:8,}  {preview.tokens:11,}  {size_in_words(preview.size):>8}"
            _say(f"{name}  {counts}{'  done' if preview.is_done else ''}")
        tokens = sum(preview.tokens for preview in left.values())
        size = sum(preview.size for preview in left.values())
        _say(f"Left, with an empty cache: {tokens:,} tokens, and {size_in_words(size)} of states")
        self._raise_failures()

    def _prepare(self, cell: Cell) -> FitCell | AnchorCell:
        """Parses and checks a cell's flags."""
        # A dataset's `answers` are meant for its anchors, so its other cells ignore them.
        of_anchor = vars(AnchorSettings()) if cell.is_anchor else ["answers"]
        flags = {name: value for name, value in cell.flags.items() if name not in of_anchor}
        fit = self._parse(flags)
        task_for(fit.datamodule.settings).with_defaults(fit.model.settings)
        if fit.config.ckpt_path is not None:
            raise InputError("A sweep resumes by itself. Leave out --ckpt_path.")
        if re.search("spawn|fork|notebook", str(fit.config.trainer.strategy)):
            raise InputError("This strategy would load the LLM for each cell anew. Use ddp.")
        folder = Path(fit.trainer.default_root_dir, "lightning_logs", self._name, cell.name)
        if cell.is_anchor:
            return AnchorCell(cell, folder, fit, AnchorSettings.of(cell.flags))
        defaults = defaults_of(folder / CONFIG)
        return FitCell(cell, folder, fit, self._parse(defaults | flags) if defaults else None)

    def _record_failure(self, cell: Cell, error: Exception) -> str:
        if isinstance(error, InputError):
            reason = str(error)
        else:
            traceback.print_exception(error)
            reason = described(error)
        self._failures.append(f"  {cell.name}: {reason}")
        return reason

    def _raise_failures(self) -> None:
        """Raises if a cell failed: only on rank 0, which Lightning kills if another rank fails."""
        if self._failures and rank() == 0:
            heading = f"{counted(len(self._failures), 'cell')} failed:"
            raise InputError("\n".join([heading, *self._failures]))


def _say(line: str) -> None:
    if rank() == 0:
        terminal.show([line])
