"""How the LLM answered, as a part of a run's record, with the two baselines that go with it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from cd_lightning.config.wording import counted
from cd_lightning.data.writers import Cell
from cd_lightning.experiments.own_answers.settings import AnswerSettings
from cd_lightning.runs.conclusion import conclusion
from cd_lightning.runs.parts import Baseline, OwnLabels, Part, SectionText
from cd_lightning.runs.record import RunRecord

if TYPE_CHECKING:
    from cd_lightning.runs.assessment import Evidence

RESPONSES = "responses.csv"
REFERENCE = Baseline(
    name="reference",
    words="a guess from the reference alone",
    method="a model of the reference answer alone",
    heading="reference alone",
    label="reference alone",
    dashes=":",
    is_always_told=False,
)
CONFIDENCE = Baseline(
    name="confidence",
    words="the model's own confidence",
    method="the model's own confidence (the mean log-probability of its response)",
    heading="the model's confidence",
    label="confidence",
    bar="confidence",
    dashes="--",
    is_stressed=True,
)


@dataclass(frozen=True)
class ResponseSummary(Part):
    """How the LLM answered a run's rows, in a run with a reference column.

    Attributes:
        n_cut_off: The responses that were stopped by the limit on new tokens.
        grader: What graded them: "references", a "column" of the file, or a user's "function".
        generated: The number of distinct prompts whose response the cache lacked.
        seconds: The time for those, including the loading of the LLM.
    """

    key = "responses"
    baselines = (CONFIDENCE, REFERENCE)
    files = (RESPONSES,)
    explains_labels = True
    table = (
        "own-answers",
        "Runs on the model's own answers: the share of its responses that are right, and the "
        "probes' peak AUC. Then come the AUC of the model's confidence and of a guess from the "
        "reference alone, each with the first layer that is significantly above it. Each model has "
        "its own labels.",
    )

    n_rows: int
    n_right: int
    n_cut_off: int
    n_empty: int
    grader: str
    generated: int
    seconds: float

    @property
    def share_right(self) -> float:
        return self.n_right / self.n_rows

    @property
    def tally(self) -> str:
        """The line on how many responses are right."""
        return (
            f"Responses: {self.n_right:,} of {self.n_rows:,} are right ({self.share_right:.0%}). "
            f"{self.n_cut_off:,} were cut off, and {self.n_empty:,} are empty."
        )

    @classmethod
    def added_to(cls, run: RunRecord, evidence: "Evidence") -> RunRecord:
        if cls.key not in evidence.plan.extras:
            return run
        from cd_lightning.experiments.own_answers.baselines import with_answers  # Slow to import.

        return with_answers(run, evidence)

    def lines(self, run: RunRecord) -> list[str]:
        generated = counted(self.generated, "response")
        return [
            self.tally,
            f"Generated: {generated} that the cache lacked, in {self.seconds:.1f} s",
        ]

    def brief(self, run: RunRecord) -> list[str]:
        words = [f"{self.share_right:.0%} right"]
        if run.baselines.confidence is not None:
            words.append(f"confidence AUC {run.baselines.confidence:.3f}")
        return words

    def methods(self, run: RunRecord) -> str:
        settings = AnswerSettings.of(run.settings)
        return (
            f"The model answered each prompt greedily, in at most {settings.max_new_tokens} "
            "tokens, and a row's label is whether that was right by the column "
            f'"{settings.reference_column}".'
        )

    def title_words(self, run: RunRecord) -> list[str]:
        if run.settings.reads_response:
            return ["own answers", "read at the response"]
        return ["own answers"]

    def section(self, run: RunRecord) -> SectionText:
        sentence = conclusion(run)
        if run.significance.verdict is None:
            sentence += " Whether the probe beats the model's confidence was not tested."
        return SectionText(
            name="answers",
            kind="Own answers",
            sentence=sentence,
            remarks=[self.tally],
            note="The labels are whether the model's own response is right.",
            sums_up_run=True,
        )

    def remark(self, run: RunRecord) -> str:
        if run.baselines.confidence is None or not run.settings.statistics:
            return ""
        confidence = f"its confidence (AUC {run.baselines.confidence:.3f})"
        if beats := run.beats[CONFIDENCE.name]:
            return f"beats {confidence} from layer {beats.layer}"
        return f"not above {confidence}"

    def table_row(self, run: RunRecord) -> dict[str, Cell]:
        row: dict[str, Cell] = {
            "responses": self.n_rows,
            "right": self.share_right,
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
            words="the grades of its own answers",
            settings={"reference_column": AnswerSettings.of(run.settings).reference_column},
        )
