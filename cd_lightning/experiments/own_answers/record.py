"""How the LLM answered, as a part of a run's record, with the two baselines that go with it."""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cd_lightning.config.wording import counted
from cd_lightning.data.writers import Cell
from cd_lightning.experiments.own_answers.settings import AnswerSettings
from cd_lightning.runs.conclusion import conclusion
from cd_lightning.runs.parts import Baseline, OwnLabels, Part, SectionText
from cd_lightning.runs.record import RunRecord
from cd_lightning.stats.significance import ALPHA

if TYPE_CHECKING:
    from cd_lightning.runs.assessment import Evidence

RESPONSES = "responses.csv"
REFERENCE = Baseline(
    name="reference",
    words="a guess from the reference answer alone",
    method="a model of the reference answer alone",
    heading="reference alone",
    label="reference alone",
    in_caveat="the reference-only baseline",
    dashes=(1, 1.5),
    is_always_told=False,
)
CONFIDENCE = Baseline(
    name="confidence",
    words="the model's own confidence",
    method="the model's own confidence",
    heading="the model's confidence",
    label="confidence",
    bar="confidence",
    in_caveat="its confidence",
    dashes=(8, 2),
    is_stressed=True,
)
BY_LETTER = "choices"
BY_COLUMN = "column"
BY_FUNCTION = "function"
NARROW = 0.05  # A share that is no further above chance is said to be no better.
# For methods.txt, by grader: words that can follow "a row's label is whether".
_GRADING = {
    "math": "Math-Verify finds its final answer equal to the reference in",
    "options": "the option that it states, or the only one that it names, is the reference in",
    "words": "the response contains a reference, as whole words, from",
    BY_LETTER: "that letter is the reference in",
}


@dataclass(frozen=True)
class ResponseSummary(Part):
    """How the LLM answered a run's rows, in a run with a reference column.

    Attributes:
        n_rows: The responses that are right or wrong. `n_unclear` others were left out.
        n_cut_off: The responses that were stopped by the limit on new tokens.
        grader: What graded them: "math", "options", "words", the likeliest letter of "choices", a
            "column" of the file, or a user's "function". Up to format 3 ours was "references".
        generated: The number of distinct prompts whose response the cache lacked.
        seconds: The time for those, including the loading of the LLM.
        chance: Where there are options, the share that a random one would get right.
        is_confidence_reversed: Whether the confidence was negated, since it ranks the wrong test
            rows above the right ones.
    """

    key = "responses"
    baselines = (CONFIDENCE, REFERENCE)
    files = (RESPONSES,)
    explains_labels = True
    table = (
        "own-answers",
        "Runs on the model's own answers: the share of its responses that are right, and the "
        "probes' peak AUC. Then come the AUC of the model's confidence and of a guess from the "
        "reference answer alone, each with the first layer that is significantly above it.",
    )

    n_rows: int
    n_right: int
    n_cut_off: int
    n_empty: int
    grader: str
    generated: int
    seconds: float
    n_unclear: int = 0
    chance: float | None = None
    is_confidence_reversed: bool = False

    @property
    def share_right(self) -> float:
        return self.n_right / self.n_rows

    @property
    def tally(self) -> str:
        """The line on how many responses are right."""
        unclear = f", and left out {self.n_unclear:,} as unclear" if self.n_unclear else ""
        return (
            f"Responses: {self.n_right:,} of {self.n_rows:,} are right ({self.share_right:.0%}). "
            f"{self.n_cut_off:,} were cut off, and {self.n_empty:,} are empty. "
            f'The grader was "{self.grader}"{unclear}.'
        )

    @classmethod
    def added_to(cls, run: RunRecord, evidence: "Evidence") -> RunRecord:
        if cls.key not in evidence.plan.extras:
            return run
        from cd_lightning.experiments.own_answers.baselines import with_answers  # Slow to import.

        return with_answers(run, evidence)

    def opening(self) -> str:
        from scipy.stats import binom  # Slow to import.

        verb = "contain the reference answer" if self.grader == "words" else "are right"
        words = f"{self.share_right:.0%} of the model's {self.n_rows:,} responses {verb}"
        if self.chance is None or binom.sf(self.n_right - 1, self.n_rows, self.chance) < ALPHA:
            return words
        better = "no" if self.share_right < self.chance + NARROW else "not significantly"
        return f"{words}, which is {better} better than chance ({self.chance:.0%})"

    def sentence(self, run: RunRecord) -> str:
        if not self.is_confidence_reversed:
            return ""
        return "The confidence is negated here, since it ranks these rows better that way."

    def lines(self, run: RunRecord) -> list[str]:
        generated = counted(self.generated, "response")
        return [
            self.tally,
            f"Generated: {generated} in {self.seconds:.1f} s. Any others were in the cache.",
        ]

    def brief(self, run: RunRecord) -> list[str]:
        words = [f"{self.share_right:.0%} right"]
        if run.baselines.confidence is not None:
            words.append(f"confidence AUC {run.baselines.confidence:.3f}")
        return words

    def methods(self, run: RunRecord) -> str:
        settings = AnswerSettings.of(run.settings)
        response = f"answered each prompt greedily, in at most {settings.max_new_tokens} tokens"
        confidence = "the mean log-probability of its response"
        if settings.picks_letter:
            response = "answered with the likeliest of the options' letters"
            confidence = "the log of that letter's share of the letters' probability"
        elif settings.stop:
            response += f" and up to {json.dumps(settings.stop, ensure_ascii=False)}"
        if self.is_confidence_reversed:
            confidence += ", negated since that ranks the test rows better"
        grading = _GRADING.get(self.grader, "that was right by")
        left_out = ""
        if self.n_unclear:
            left_out = f" We left out {counted(self.n_unclear, 'row')} with an unclear response."
        return (
            f"The model {response}, and a row's label is whether {grading} the column "
            f'"{settings.reference_column}".{left_out} Its confidence is {confidence}.'
        )

    def title_words(self, run: RunRecord) -> list[str]:
        if run.settings.reads_response:
            return ["own answers", "read at the response"]
        return ["own answers"]

    def section(self, run: RunRecord) -> SectionText:
        return SectionText(
            name="answers",
            kind="Own answers",
            introduction="Does the model know when it will be wrong? The model answers each "
            "question, and the probes predict whether its response is right, that is, matches the "
            "reference answer. They are compared with the model's confidence, which is the "
            "log-probability of its response, and with a baseline that guesses from the reference "
            "answer alone, since some answers are easier than others.",
            sentence=conclusion(run),
            remarks=[self.tally],
            note="The labels are whether the model's own response is right.",
        )

    def remark(self, run: RunRecord) -> str:
        if run.baselines.confidence is None:
            return ""
        words = f"the model's confidence has AUC {run.baselines.confidence:.3f}"
        if run.metric != "auc":
            words += f", against the probes' peak of {run.curves['auc'].top:.3f}"
        if beats := run.beats[CONFIDENCE.name]:
            words += f", and is beaten from layer {beats.layer}"
        return words

    def table_row(self, run: RunRecord) -> dict[str, Cell]:
        row: dict[str, Cell] = {
            "responses": self.n_rows,
            "right": self.share_right,
            "unclear": self.n_unclear,
            "cut off": self.n_cut_off,
            "empty": self.n_empty,
            "peak AUC": run.curves["auc"].top,
        }
        for name in (CONFIDENCE.name, REFERENCE.name):
            place = run.beats[name]
            layer = "none" if place is None else str(place.layer)
            row[name] = run.baselines[name]
            row[f"beats {name}"] = layer if run.settings.statistics else "not tested"
        return row

    def own_labels(self, run: RunRecord) -> OwnLabels:
        return OwnLabels(
            name="own answers",
            words="whether the model's response is right",
            settings={"reference_column": AnswerSettings.of(run.settings).reference_column},
        )
