"""All that is settled before the weights load: rows, prompts, the split, and the cache's key."""

from collections import defaultdict
from dataclasses import asdict, dataclass, fields, replace

import torch

from cd_lightning.base.errors import Notice
from cd_lightning.base.words import counted
from cd_lightning.data.examples import Example, fingerprint
from cd_lightning.data.folds import fold_numbers
from cd_lightning.data.loading import Loaded, load_rows
from cd_lightning.data.options import DataOptions
from cd_lightning.data.overlap import Overlap
from cd_lightning.data.reading import Reading
from cd_lightning.data.split import Prompts, Split, split, user_split
from cd_lightning.data.table import Table
from cd_lightning.llm.cache import StateCache
from cd_lightning.llm.options import LlmOptions, TokenIds
from cd_lightning.llm.plan import StatePlan, plan_states, tokens_fingerprint
from cd_lightning.reporting.settings import DataSettings, Fingerprints


@dataclass(frozen=True)
class Plan:
    """`prompts` are by the rows' ids. Probes that are already trained get only test rows.

    Attributes:
        taught: The rows that the probes are or were trained on, if they are at hand.
        cut: By id, the texts that the LLM got otherwise: cut, or with noise.
        table: The source, if it is needed again: `predict` copies its columns.
        overlap: With the rows that the probes were trained on, if these are another dataset's.
    """

    states: StatePlan
    split: Split
    prompts: dict[int, TokenIds]
    reading: Reading
    settings: DataSettings
    fingerprints: Fingerprints
    notices: list[Notice]
    taught: list[Example]
    cut: dict[int, str]
    table: Table | None = None
    overlap: Overlap | None = None

    @property
    def cache(self) -> StateCache:
        return self.states.cache

    @property
    def facts(self) -> dict[str, object]:
        """All that decides the states and the split."""
        return asdict(self.settings) | asdict(self.fingerprints)


def plan_fit(llm: LlmOptions, data: DataOptions, device: torch.device) -> Plan:
    """The rows are checked first, so that a mistake in them does not wait for a download."""
    loaded = load_rows(data)
    if data.split_column is None:
        _divided(loaded, {row.id: row.texts for row in loaded.rows})
    states, prompts = tokenized(llm, loaded, device)
    plan = assembled(loaded, states, _divided(loaded, prompts), prompts)
    return replace(plan, notices=plan.notices + _contradictions(loaded, prompts))


def _divided(loaded: Loaded, prompts: Prompts) -> Split:
    rows, data = loaded.rows, loaded.options
    if data.split_column is not None:
        return user_split(loaded.ledger, rows, prompts)
    if data.folds is not None:
        return Split(rows, rows, fold_numbers(rows, data.folds, data.seed, prompts, "--data.folds"))
    return split(rows, data.test_size, data.seed, prompts)


def tokenized(
    llm: LlmOptions, loaded: Loaded, device: torch.device
) -> tuple[StatePlan, dict[int, TokenIds]]:
    states = plan_states(llm, loaded.template, loaded.texts(), device)
    return states, dict(zip((row.id for row in loaded.rows), states.prompts.ids, strict=True))


def assembled(
    loaded: Loaded, states: StatePlan, parts: Split, prompts: dict[int, TokenIds]
) -> Plan:
    used = sorted({*parts.train, *parts.test}, key=lambda row: row.id)
    spec, options = states.cache.spec, loaded.options
    resolved = {
        **vars(options),
        **asdict(spec),
        "llm": states.origin.name,
        "revision": states.origin.commit,
        "random_weights": states.origin.is_random,
        "classes": loaded.classes,
        "chat_template": states.prompts.chat,
        "max_tokens": states.prompts.max_tokens,
    }
    return Plan(
        states=states,
        split=parts,
        prompts={row.id: prompts[row.id] for row in used},
        reading=loaded.ledger.reading(used, len(loaded.classes) if options.label_column else 0),
        settings=DataSettings(**{each.name: resolved[each.name] for each in fields(DataSettings)}),
        fingerprints=Fingerprints(
            weights=spec.weights,
            tokenizer=states.tokenizer,
            data=fingerprint(used),
            split=fingerprint(parts.train, *parts.test_parts()),
            prompts=tokens_fingerprint(prompts[row.id] for row in used),
        ),
        notices=[*loaded.ledger.all_notices(), *states.origin.notices, *states.prompts.notices],
        taught=parts.train,
        cut={
            row.id: "\n".join(kept)
            for row, kept in zip(loaded.rows, states.prompts.texts, strict=True)
            if kept != row.texts
        },
    )


def _contradictions(loaded: Loaded, prompts: dict[int, TokenIds]) -> list[Notice]:
    alike: defaultdict[TokenIds, list[Example]] = defaultdict(list)
    for row in loaded.rows:
        alike[prompts[row.id]].append(row)
    torn = [rows for rows in alike.values() if len({row.label for row in rows}) > 1]
    if not torn:
        return []
    message = (
        f"The same prompt has different labels in {counted(sum(map(len, torn)), 'row')}, such as "
        f"{loaded.ledger.table.place(torn[0][0].id)}. No probe can get them all right. If another "
        "column tells them apart, name it in --data.template."
    )
    return [Notice("conflicting_labels", message)]
