"""Sends requests through the LLM by the fastest way that holds, and recovers when a batch fails."""

import logging
import time
from collections.abc import Iterator, Sequence

from cd_lightning.base.devices import is_out_of_memory, release_memory
from cd_lightning.config.errors import InputError, Notice, described
from cd_lightning.forward.batch_size import BatchSize
from cd_lightning.forward.passes import PLAIN, Batch, Passes, Way
from cd_lightning.forward.requests import Request
from cd_lightning.forward.self_check import PROMPTS, Choice, SelfCheck, kind_of
from cd_lightning.llm.architecture import longest_batchable, text_config
from cd_lightning.llm.loading import SMALLER

log = logging.getLogger(__name__)


class Batcher:
    """Runs requests in batches.

    After `batches`, `check_tokens`, `check_seconds` and `notices` tell of the self-check and of
    fallbacks.
    """

    def __init__(self, passes: Passes, causal: bool) -> None:
        self._passes, self._causal, llm = passes, causal, passes.llm
        # int8 picks its outliers per batch, so a prompt's state would depend on its neighbours.
        self._goes_plainly = any(type(each).__name__ == "Linear8bitLt" for each in llm.modules())
        self._horizon = longest_batchable(text_config(llm.config))
        self._size = BatchSize(llm)
        self.check_tokens, self.check_seconds = 0, 0.0
        self.notices: list[Notice] = []

    def batches(self, requests: Sequence[Request]) -> Iterator[Batch]:
        llm = self._passes.loaded
        for each in requests:
            each.check(len(llm.layers))
        yield from self._finish([r for r in requests if len(r.ids) <= self._horizon], None)
        if long := [r for r in requests if len(r.ids) > self._horizon]:
            yield from self._finish(long, PLAIN)
        if len(long) > PROMPTS:
            message = (
                f"Prompts of more than {self._horizon:,} tokens went one at a time, since past "
                "that length the LLM rescales its positions by the longest prompt of a batch."
            )
            self._note(Notice("slow_path", message))
        self._note(*llm.findings.notices)

    def _finish(self, requests: Sequence[Request], given: Way | None) -> Iterator[Batch]:
        """Starts again on what is left, whenever a batch has failed."""
        left = dict.fromkeys(requests)
        while left:
            way = given
            try:
                way, some = (given, list(left)) if given else self._choose(list(left))
                for batch in self._passes.run(way, some, self._size):
                    for request in batch.requests:
                        del left[request]
                    yield batch
                    self._size.pace(batch.tokens, batch.seconds)
                continue
            except InputError:
                raise
            except Exception as error:  # Models fail in every possible way.
                self._recover(error, way, max(len(each.ids) for each in left))
            release_memory()  # Not before now, since the error held on to the batch.

    def _choose(self, requests: list[Request]) -> tuple[Way, list[Request]]:
        """A way, and the requests to send by it. So few as a check would take go plainly."""
        if self._goes_plainly or len(requests) == 1:
            return PLAIN, requests
        known = self._passes.loaded.findings.choices
        name = self._passes.layers, frozenset(map(kind_of, requests))
        choice = known.get(name, Choice(PLAIN, 0))
        if len(unchecked := [r for r in requests if len(r.ids) > choice.longest]) > PROMPTS:
            started, check = time.perf_counter(), SelfCheck(self._passes, requests)
            known[name] = choice = check.choose(int(self._size), self._causal)
            self.check_tokens += check.tokens
            self.check_seconds += time.perf_counter() - started
        elif unchecked:
            return PLAIN, unchecked
        self._note(*choice.notices)
        return choice.way, requests

    def _recover(self, error: Exception, way: Way | None, longest: int) -> None:
        """Makes the next try smaller or plainer. `way` is None if the self-check has failed."""
        if is_out_of_memory(error):
            if way == PLAIN or not self._size.halve():
                raise InputError(
                    f"Out of memory, even with one prompt at a time, of up to {longest:,} tokens. "
                    f"Lower --data.max_tokens. {SMALLER}."
                ) from error
            log.warning("Out of memory. Going on with batches of %d tokens.", int(self._size))
            return
        if way in (None, PLAIN):
            raise InputError(
                f"The LLM's plain forward pass failed on prompts of up to {longest:,} tokens: "
                f"{described(error)}. Lower --data.max_tokens, or try another --data.dtype, "
                "--data.quantization or --data.llm."
            ) from error
        message = f"A batch raised {type(error).__name__}. The rest went one prompt at a time."
        self._note(Notice("slow_path", message))
        self._goes_plainly = True

    def _note(self, *notices: Notice) -> None:
        self.notices += [each for each in notices if each not in self.notices]
