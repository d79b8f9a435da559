"""`probe`, `trace` and `hidden_states`: the ways in from a notebook."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from cd_lightning.base.devices import find_device
from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, check_options, names
from cd_lightning.config.settings import (
    DEFAULT_SEED,
    WHOLE_PROMPT,
    DataSettings,
    InMemory,
    ProbeSettings,
)
from cd_lightning.data.columns import role_column
from cd_lightning.data.conversations import holds_conversations, with_conversations
from cd_lightning.data.examples import Example
from cd_lightning.data.marks import as_conversation, with_marks, with_subjects
from cd_lightning.data.readers import memory
from cd_lightning.data.reshaping import one_example_per_row
from cd_lightning.data.row_log import RowLog
from cd_lightning.data.table import WORD, Table
from cd_lightning.data.template import PLAIN, TEXT, Template, parse_template, with_items
from cd_lightning.probes.batch import ALL
from cd_lightning.runs import terminal
from cd_lightning.runs.given_llm import LlmOrName, loading_bars, plan_states, with_llm
from cd_lightning.runs.plan import Context
from cd_lightning.runs.result import Result
from cd_lightning.runs.settings import data_settings, extended, probe_settings
from cd_lightning.runs.severity import log_warnings
from cd_lightning.store.coverage import fill_cache
from cd_lightning.store.given_states import as_states
from cd_lightning.store.keys import key_of, request_for
from cd_lightning.tasks import task_for

if TYPE_CHECKING:
    from cd_lightning.experiments.trace.record import Trace


def probe(
    texts: Any = None,
    labels: Iterable[Any] | str | None = None,
    *,
    states: Any = None,
    llm: LlmOrName = DataSettings.llm,
    tokenizer: Any = None,
    groups: Iterable[Any] | str | None = None,
    grade: Callable[[str, Any], object] | None = None,
    root_dir: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    **options: Any,
) -> Result:
    """Probes every layer of an LLM for a concept, as `cd-lightning fit` does.

    Args:
        texts: A list of texts; a DataFrame, a Dataset or a dictionary of columns; or anything that
            `--data.dataset` takes.
        labels: A label for each text, or a column's name. By default the usual column. With
            `task="regression"`, also a table of targets, or a list of columns' names.
        states: A tensor or an array of [rows, layers, width], to probe in place of an LLM's. Any
            texts then serve only the text baseline.
        llm: A name on the Hugging Face Hub, a folder, or a model in memory.
        tokenizer: That of a model in memory.
        groups: A group for each text, or a column's name. A group is never split up.
        grade: With `reference_column`, a function that takes a response and its reference, a text
            or a list as in the data, and says whether the response is right.
        root_dir: Saves the run under this folder, in `lightning_logs/version_N`.
        device: By default a GPU, if there is one. A model in memory stays where it is.
        progress: Whether to show progress bars.
        **options: Any `--data.*` or `--model.*` flag, such as `template`, `site` or `l2`.
    """
    # Lightning takes seconds to import, and `hidden_states` does without it.
    from cd_lightning.callbacks.concept_depth import SilentDepth
    from cd_lightning.datamodule import HiddenStateDataModule
    from cd_lightning.experiments.predict.in_python import KeptProbes
    from cd_lightning.module import LayerProbes
    from cd_lightning.trainer import fit_in_program

    of_data, of_probes = _sorted_options("probe", options)
    probes = LayerProbes(**of_probes)
    data = HiddenStateDataModule(**of_data)
    if grade is not None and not (callable(grade) and data.settings.generates):
        raise InputError(
            "grade takes a function of a response and its reference. Pass it together with "
            "reference_column."
        )
    has_texts = texts is not None
    if states is not None:
        states, texts = _with_states(states, texts, labels)
        of_llm = [*names(data.settings, Tag.STATES), "reference_column", "answers"]
        unused = [name for name in of_llm if name in options]
        if llm != DataSettings.llm:
            unused.append("llm")
        if unused:
            raise InputError(f"states stand in for the LLM and its prompts. Leave out {unused[0]}.")
    elif not has_texts:
        raise InputError("There is nothing to probe. Pass texts and labels, or states and labels.")
    settings, table = _with_rows(data.settings, texts, {"label": labels, "group": groups})
    if states is not None and table is not None:
        as_states(states, len(table))
    source = llm if states is None else None
    is_plain = table is not None and settings.span == WHOLE_PROMPT and not settings.generates
    depth = SilentDepth(shows_rows=progress and not is_plain)
    with loading_bars(progress), with_llm(settings, source) as (data.settings, model):
        functions = {"grade": grade} if grade else {}
        data.in_memory = InMemory(table, model, tokenizer, states, has_texts, functions)
        fit_in_program(probes, data, [depth], find_device(device), root_dir, progress)
    result = depth.result
    assert result is not None
    if table is not None:
        result.keep_rows(table)
    if states is None:
        result.kept_probes = KeptProbes.of(probes.stack, probes.trained, settings, data.in_memory)
    log_warnings(result.warnings)
    return result


def trace(
    texts: Any = None,
    labels: Iterable[Any] | str | None = None,
    *,
    llm: LlmOrName = DataSettings.llm,
    tokenizer: Any = None,
    groups: Iterable[Any] | str | None = None,
    output: str | os.PathLike[str] | None = None,
    root_dir: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    progress: bool = True,
    **options: Any,
) -> "Trace":
    """Finds the tokens, layers, parts and heads that an LLM takes a concept from, as `trace` does.

    The arguments are those of `probe`. A trace needs `answers`, unless the rows bring their own.

    Args:
        output: Saves the trace in this folder, rather than in a new one under any `root_dir`.
    """
    from cd_lightning.experiments.trace import record, run  # Slow to import.

    if options.pop("states", None) is not None:
        raise InputError("A trace needs an LLM to patch. Pass llm, or use `probe` for states.")
    if texts is None:
        raise InputError("There is nothing to trace. Pass texts and labels, or a dataset's name.")
    of_data, of_probes = _sorted_options("trace", options)
    probes = probe_settings(**run.PROBE_DEFAULTS | of_probes)
    settings = data_settings(**run.DATA_DEFAULTS | of_data)
    run.check_traceable(settings)
    settings, table = _with_rows(settings, texts, {"label": labels, "group": groups})
    with (
        loading_bars(progress),
        with_llm(settings, llm) as (settings, model),
        record.trace_folder(output, root_dir) as folder,
    ):
        context = Context(find_device(device), InMemory(table, model, tokenizer), progress=progress)
        optimizer = of_probes.get("optimizer")
        found = run.run_trace(
            settings, probes, context, folder, optimizer=optimizer, shows_rows=progress
        )
    log_warnings(found.warnings)
    return found


def hidden_states(
    prompts: Any,
    *,
    llm: LlmOrName = DataSettings.llm,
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
        **options: Any `--data.*` flag of the LLM, such as `site`, `span`, `pooling` or `dtype`.
    """
    of_states = {*names(DataSettings, Tag.STATES | Tag.MACHINE), "seed", "subject_column"}
    known = of_states - {"noise", "max_new_tokens", "stop", "data_dir"}
    check_options("hidden_states", options, known)
    options.setdefault("seed", DEFAULT_SEED)
    table = memory.from_object(prompts)
    if not len(table):
        raise InputError("There are no prompts. Pass a list with at least one.")
    settings = data_settings(**options)
    parsed, settings, rows = _prompt_rows(table, template, settings)
    with loading_bars(progress), with_llm(settings, llm) as (settings, model):
        in_memory = InMemory(model=model, tokenizer=tokenizer)
        marks = [row.mark for row in rows]
        texts = [row.texts for row in rows]
        place = find_device(device)
        extractor, tokens = plan_states(settings, parsed, texts, place, in_memory, marks=marks)
        for row, span in enumerate(tokens.spans):
            # A string says why the span is missing. Skipping the row would shift all later ones.
            if isinstance(span, str):
                raise InputError(f"Row {row} is one {span}. Leave it out, or change span.")
        keys = list(map(key_of, tokens.ids, tokens.spans))
        if progress and tokens.spans[0] is not None:
            ids, read, _ = request_for(keys[0], extractor.llm.settings)
            terminal.show(
                [f"Read at [[ ]]: {extractor.llm.prompt_preview(ids, read.tokens(len(ids)))}"]
            )
        coverage = fill_cache(extractor, keys, ProcessGroup(), progress)
        states = extractor.cache.read(keys)[ALL, ALL].transpose(0, 1)
    log_warnings([*extractor.llm.notices, *tokens.notices, *coverage.notices])
    return states


def _prompt_rows(
    table: Table, template: str, settings: DataSettings
) -> tuple[Template, DataSettings, list[Example]]:
    """Every row of a table without labels. With the span `word`, a row is a word of `tokens`."""
    table = one_example_per_row(table, settings, ()) if settings.span == WORD else table
    table = with_items(table, template)
    parsed = parse_template(template, table.columns)
    columns = [
        role_column(table, TEXT, None if name == TEXT else name, None, ()) for name in parsed.fields
    ]
    if holds_conversations(table, columns[0], or_strings=template == PLAIN):
        table = with_conversations(table, columns[0])
        parsed, settings = as_conversation(parsed, settings)
    for column in columns:
        _check_present(table, column, may_be_empty=not parsed.is_conversation)
    texts = zip(*map(table.texts, columns), strict=True)
    rows = [Example(*each, 0) for each in enumerate(texts)]
    rows = with_subjects(RowLog(table), rows, columns, settings)
    rows, settings = with_marks(table, rows, parsed, settings)
    return parsed, settings, rows


def _with_states(states: Any, texts: Any, labels: Any) -> tuple[Tensor, Any]:
    """Returns the checked states, and the texts. Without texts, each row gets a placeholder."""
    if labels is None or isinstance(texts, str | os.PathLike):
        raise InputError("states need their labels, in memory: probe(states=..., labels=...).")
    if texts is not None:
        return as_states(states, None), texts
    states = as_states(states, len(memory.as_columns(labels, "label").popitem()[1]))
    return states, [f"row {row}" for row in range(len(states))]


def _with_rows(
    settings: DataSettings, texts: Any, roles: dict[str, Any]
) -> tuple[DataSettings, Table | None]:
    """Returns settings that name the dataset and its columns, and the table if it is in memory.

    `roles` maps "label" and "group" each to a column's name, a list of values, or None.
    """
    given = {role: each for role, each in roles.items() if each is not None}
    if task_for(settings).takes_many_columns and not isinstance(given.get("label", ""), str):
        return _with_targets(settings, texts, given)
    return _with_columns(settings, texts, given)


def _with_columns(
    settings: DataSettings, texts: Any, given: dict[str, Any]
) -> tuple[DataSettings, Table | None]:
    """Does the work of `_with_rows` when the labels and the groups are one column each."""
    if twice := [role for role in given if getattr(settings, f"{role}_column") is not None]:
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
        return replace(settings, dataset=os.fspath(texts), **columns), None
    memory.check_aligned(texts, *lists.values())
    table = memory.from_object(texts, settings.subset)
    if len(table.columns) == 1 and settings.generates:
        raise InputError(
            "There are texts, but no references. Pass both as columns: "
            'probe({"question": ..., "answer": ...}, reference_column="answer").'
        )
    if len(table.columns) == 1 and "label" not in given:
        raise InputError("There are texts, but no labels. Pass them too: probe(texts, labels).")
    for role, values in lists.items():
        table = memory.with_column(table, role, values, f"{role}s")
    return replace(settings, dataset=table.name, **columns), table


def _with_targets(
    settings: DataSettings, texts: Any, given: dict[str, Any]
) -> tuple[DataSettings, Table | None]:
    """Does the work of `_with_rows` when the labels may be several columns, or their names."""
    labels = given["label"]
    rest = {role: each for role, each in given.items() if role != "label"}
    if settings.label_column is not None:
        raise InputError("Pass either labels or label_column, and not both.")
    if isinstance(labels, list | tuple) and not isinstance(texts, list | tuple):
        are_names = all(isinstance(each, str) and not re.search(r"^\W*\d", each) for each in labels)
        if labels and are_names:
            return _with_columns(replace(settings, label_column=list(labels)), texts, rest)
    memory.check_aligned(texts, labels)
    targets = memory.as_columns(labels, "label")
    first = {"label": next(iter(targets.values()))}
    as_one, table = _with_columns(settings, texts, first | rest)
    assert table is not None
    for name, values in targets.items():
        table = memory.with_column(table, name, values, "labels")
    return replace(as_one, label_column=list(targets)), table


def _sorted_options(
    function: str, options: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits keywords into the `--data.*` and the `--model.*` flags, and refuses any other."""
    of_data = {each.name for each in fields(extended(DataSettings))} - {"dataset"}
    of_probes = {each.name for each in fields(ProbeSettings)}
    check_options(function, options, of_data | of_probes)
    data = {name: value for name, value in options.items() if name not in of_probes}
    probes = {name: value for name, value in options.items() if name in of_probes}
    return data, probes


def _check_present(table: Table, column: str, may_be_empty: bool) -> None:
    """Refuses a missing prompt, since skipping its row would shift the states of later rows."""
    values = table.cells_of(column)
    for row, (value, text) in enumerate(zip(values, table.texts(column), strict=True)):
        if not text and not (may_be_empty and isinstance(value, str)):
            raise InputError(f"The prompt in {table.place(row)} is {value!r}. Leave that row out.")
