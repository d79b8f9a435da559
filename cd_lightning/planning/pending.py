"""A plan that waits for the LLM's own responses, which decide its labels and so its split."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from cd_lightning.base.process_group import ProcessGroup
from cd_lightning.config.fields import Tag, values
from cd_lightning.llm.prompts import tokens_fingerprint
from cd_lightning.llm.token_ids import TokenIds
from cd_lightning.planning.plan import Plan
from cd_lightning.store.extraction import Extractor
from cd_lightning.store.responses import Responses, ResponseStore


@dataclass(frozen=True)
class PendingPlan:
    """The `prompts` that the LLM has yet to answer, and the function that then makes the plan."""

    extractor: Extractor
    prompts: list[TokenIds]
    finish: Callable[[Responses], Plan]

    @property
    def facts(self) -> dict[str, object]:
        """All that decides the responses, on which the ranks must agree before they share them."""
        settings = values(self.extractor.llm.settings, Tag.STATES, but=Tag.NAME)
        weights = self.extractor.cache.spec.weights
        return settings | {"weights": weights, "prompts": tokens_fingerprint(self.prompts)}

    def responses(self, group: ProcessGroup, progress: bool) -> Responses:
        """Lets the LLM answer. All ranks must call it together."""
        store = ResponseStore(self.extractor)
        return store.respond(self.prompts, group, progress)


PlanDraft = Plan | PendingPlan


def then(draft: PlanDraft, change: Callable[[Plan], Plan]) -> PlanDraft:
    """Applies a change to a plan: at once, or when it is finished."""
    if isinstance(draft, Plan):
        return change(draft)
    return replace(draft, finish=lambda responses: change(draft.finish(responses)))


def finished(draft: PlanDraft, progress: bool = False) -> Plan:
    """The plan, after this process alone has generated any responses that it waits for."""
    if isinstance(draft, Plan):
        return draft
    return draft.finish(draft.responses(ProcessGroup(), progress))


def finished_from_store(draft: PendingPlan, weights: str | None = None) -> Plan | None:
    """The plan, if all of its responses are stored. A dry run must be told the `weights`."""
    store = ResponseStore(draft.extractor, weights)
    if not store.holds_all(draft.prompts):
        return None
    return draft.finish(store.respond(draft.prompts, ProcessGroup(), progress=False))
