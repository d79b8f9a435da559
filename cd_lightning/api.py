"""`probe` and `hidden_states`: the ways in from a notebook."""

import difflib
import inspect
import logging
import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import torch
import transformers
from torch import Tensor

from cd_lightning.base.devices import find_device
from cd_lightning.base.errors import InputError
from cd_lightning.base.team import Team
from cd_lightning.data.columns import role_column
from cd_lightning.data.options import DataOptions
from cd_lightning.data.readers import memory
from cd_lightning.data.table import Table
from cd_lightning.data.template import PLAIN, TEXT, parse_template
from cd_lightning.llm import inventory
from cd_lightning.llm.borrowed import can_be_cached
from cd_lightning.llm.options import DEFAULT_LLM, LlmOptions
from cd_lightning.llm.plan import plan_states
from cd_lightning.llm.supply import supply_states
from cd_lightning.probes.budget import budget_bytes
from cd_lightning.probes.rows import ALL
from cd_lightning.reporting.result import Result

Llm = str | os.PathLike[str] | torch.nn.Module

log = logging.getLogger(__name__)


def probe(
    texts: Any,
    labels: Iterable[Any] | str | None = None,
    *,
    llm: Llm = DEFAULT_LLM,
    tokenizer: Any = None,
    groups: Iterable[Any] | str | None = None,
    root_dir: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    **options: Any,
) -> Result:
    """Probes every layer of an LLM for a concept, as `cd-lightning fit` does.

    Args:
        texts: A list of texts; a DataFrame, a Dataset or a dictionary of columns; or anything that
            `--data.dataset` takes.
        labels: A label for each text, or a column's name. By default the usual column.
        llm: A name on the Hugging Face Hub, a folder, or a model in memory.
        tokenizer: That of a model in memory.
        groups: A group for each text, or a column's name. A group is never split up.
        root_dir: Saves the run under this folder, in `lightning_logs/version_N`.
        device: By default a GPU, if there is one. A model in memory stays where it is.
        progress: Whether to show progress bars.
        **options: Any `--data.*` or `--model.*` flag, such as `template`, `site` or `l2`.
    """
    # Lightning takes seconds to import, and `hidden_states` does without it.
    from cd_lightning.datamodule import HiddenStateDataModule
    from cd_lightning.harness.unattended import fit
    from cd_lightning.module import LayerProbes

    of_model, of_data = (
        inspect.signature(kind).parameters for kind in (LayerProbes, HiddenStateDataModule)
    )
    _check_names("probe", options, {*of_model, *of_data} - {"dataset"})
    probes = LayerProbes(**{name: options.pop(name) for name in of_model if name in options})
    data = HiddenStateDataModule(**options)
    data.data_options = _with_rows(data.data_options, texts, {"label": labels, "group": groups})
    with _loading_bars(progress), _with_llm(data.llm_options, llm, tokenizer) as data.llm_options:
        result = fit(probes, data, find_device(device), root_dir, progress)
    for warning in result.warnings:
        log.warning("Warning: %s", warning.message)
    return result


def hidden_states(
    prompts: Any,
    *,
    llm: Llm = DEFAULT_LLM,
    tokenizer: Any = None,
    template: str = PLAIN,
    device: str | torch.device | None = None,
    progress: bool = True,
    **options: Any,
) -> Tensor:
    """The states that probes read: [rows, layers, width], on the CPU, in the LLM's dtype.

    Args:
        prompts: A list of texts, or a DataFrame or Dataset with the columns of `template`.
        llm: A name on the Hugging Face Hub, a folder, or a model in memory.
        tokenizer: That of a model in memory.
        template: The prompt around each text.
        device: By default a GPU, if there is one. A model in memory stays where it is.
        progress: Whether to show a progress bar.
        **options: Any `--data.*` flag of the LLM, such as `site`, `pooling` or `dtype`.
    """
    _check_names(
        "hidden_states",
        options,
        {each.name for each in fields(LlmOptions)} - {"model", "without_weights"},
    )
    table = memory.from_object(prompts)
    if not len(table):
        raise InputError("There are no prompts. Pass a list with at least one.")
    parsed = parse_template(template, table.columns)
    columns = [
        role_column(table, TEXT, None if name == TEXT else name, None, ()) for name in parsed.fields
    ]
    for column in columns:
        _check_present(table, column)
    texts = list(zip(*map(table.texts, columns), strict=True))
    options["cache_dir"], where = (
        inventory.cache_root(options.get("cache_dir")),
        find_device(device),
    )
    with _loading_bars(progress), _with_llm(LlmOptions(**options), llm, tokenizer) as chosen:
        plan = plan_states(chosen, parsed, texts, where)
        extractor = plan.extractor(where, budget_bytes(chosen.memory_gb, torch.device("cpu")))
        supply = supply_states(extractor, plan.prompts.ids, Team(), progress=progress)
        states = plan.cache.states(plan.prompts.ids)[ALL, ALL].transpose(0, 1)
    for warning in (*plan.origin.notices, *plan.prompts.notices, *supply.notices):
        log.warning("Warning: %s", warning.message)
    return states


def _with_rows(options: DataOptions, texts: Any, roles: dict[str, Any]) -> DataOptions:
    """`roles` has, for the label and the group, a column's name, a list of values, or None."""
    given = {role: each for role, each in roles.items() if each is not None}
    if twice := [role for role in given if getattr(options, f"{role}_column") is not None]:
        raise InputError(f"Pass either {twice[0]}s or {twice[0]}_column, and not both.")
    lists = {role: each for role, each in given.items() if not isinstance(each, str)}
    columns: dict[str, Any] = {
        f"{role}_column": role if role in lists else each for role, each in given.items()
    }
    if isinstance(texts, str | os.PathLike):
        if lists:
            raise InputError(
                "texts is one string, but there are many labels. Pass a list of texts."
            )
        return replace(options, dataset=os.fspath(texts), **columns)
    memory.check_aligned(texts, *lists.values())
    table = memory.from_object(texts, options.subset)
    if len(table.columns) == 1 and "label" not in given:
        raise InputError("There are texts, but no labels. Pass them too: probe(texts, labels).")
    for role, values in lists.items():
        table = memory.with_column(table, role, values, f"{role}s")
    return replace(options, dataset=table.name, table=table, **columns)


@contextmanager
def _with_llm(options: LlmOptions, llm: Llm, tokenizer: Any) -> Iterator[LlmOptions]:
    if isinstance(llm, str | os.PathLike):
        yield replace(options, llm=os.fspath(llm), tokenizer=tokenizer)
    elif can_be_cached(llm):
        yield replace(options, model=llm, tokenizer=tokenizer)
    else:
        with inventory.scratch_folder(options.cache_dir) as folder:
            yield replace(options, model=llm, tokenizer=tokenizer, cache_dir=folder)


@contextmanager
def _loading_bars(wanted: bool) -> Iterator[None]:
    hides = not wanted and transformers.logging.is_progress_bar_enabled()
    if hides:
        transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if hides:
            transformers.logging.enable_progress_bar()


def _check_names(function: str, options: Iterable[str], known: Collection[str]) -> None:
    for name in options:
        if name not in known:
            guesses = difflib.get_close_matches(name, known, n=1)
            hint = (
                f"Did you mean {guesses[0]}?"
                if guesses
                else f"It takes: {', '.join(sorted(known))}."
            )
            raise InputError(f"{function} has no option {name}. {hint}")


def _check_present(table: Table, column: str) -> None:
    """A row cannot be left out here, since the states are paired with the rows by their places."""
    values = table.values(table.columns.index(column))
    for row, (value, text) in enumerate(zip(values, table.texts(column), strict=True)):
        if not text and not isinstance(value, str):
            raise InputError(f"The prompt in {table.place(row)} is {value}. Leave that row out.")
