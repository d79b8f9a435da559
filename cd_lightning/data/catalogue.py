"""The datasets known by name: the paper's nine, with its prompts (appendix A.4), and our own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cd_lightning.config.checks import members
from cd_lightning.data import geography, minimal_pairs
from cd_lightning.data.download import Download
from cd_lightning.data.table import Table

AUTHORS_FILES = (
    "https://raw.githubusercontent.com/Luckfort/CD/4902d58365f7cdc603cfe71c0b627dfbcd1a1125/dataset"
)
IMDB_FILE = (
    "https://huggingface.co/datasets/stanfordnlp/imdb/resolve/main/plain_text/"
    "test-00000-of-00001.parquet"
)
JUDGE = "Judge the statement is True or False. {text}"


@dataclass(frozen=True)
class Dataset:
    """Where a dataset's rows are, and what they mean.

    Attributes:
        source: The file to download, or the function that makes the rows.
        classes: The names of labels 0 and 1.
        answers: The words with which an LLM would answer for labels 0 and 1. By default, the
            names of the classes, capitalized.
        label_values: How the file spells labels 0 and 1.
        dropped_label: A third label in the file, whose rows are left out.
        per_label: The paper uses this many rows of each label, the first in the file.
    """

    template: str
    source: Download | Callable[[], Table]
    text_column: str
    classes: tuple[str, str]
    answers: tuple[str, str] | None = None
    label_column: str = "label"
    label_values: tuple[str, str] = ("0", "1")
    dropped_label: str | None = None
    group_column: str | None = None
    per_label: int | None = None


def _authors_file(file: str, sha256: str, terms: str = "") -> Download:
    return Download(file, f"{AUTHORS_FILES}/{file}", sha256, terms)


CATALOGUE = {
    "geography": Dataset(
        template=JUDGE,
        source=geography.statements,
        text_column="statement",
        classes=("false", "true"),
        group_column="city",
    ),
    "agreement": Dataset(
        template="The {subject} {preposition} the {object}",
        source=minimal_pairs.agreement,
        text_column="subject",
        classes=("singular", "plural"),
        answers=("is", "are"),
        group_column="noun",
    ),
    "indirect_object": Dataset(
        template="When {a} and {b} went to the {place}, {giver} gave a {thing} to",
        source=minimal_pairs.indirect_object,
        text_column="giver",
        classes=("first", "second"),
        group_column="pair",
    ),
    "cities": Dataset(
        template=JUDGE,
        source=_authors_file(
            "cities.csv", "f2560a0c1758c69935b50125111b574b71896bb75930dd87b1d8c973c1fa086e"
        ),
        text_column="statement",
        classes=("false", "true"),
        group_column="city",
    ),
    "common_claim": Dataset(
        template=JUDGE,
        source=_authors_file(
            "common_claim.csv", "acc78556774ed0b5c3501bb4c254adebc692bab52cb5c6f39d91aad09cdf554f"
        ),
        text_column="examples",
        classes=("false", "true"),
        label_values=("False", "True"),
        dropped_label="Neither",
        per_label=3000,
    ),
    "counterfact": Dataset(
        template=JUDGE,
        source=_authors_file(
            "counterfact.csv", "5af51456d6dbd3a53d8e2ee6e4aadaca7eb02ff9136ad825866458e7283b5273"
        ),
        text_column="statement",
        classes=("false", "true"),
        group_column="subject",
        per_label=2000,
    ),
    "stsa": Dataset(
        template=(
            "{text} The sentence above is a movie review and reflects the writer's overall "
            "intention for this review. According to the sentence, judge whether the emotion is "
            "Positive or Negative."
        ),
        source=_authors_file(
            "stsa.binary.train", "71c04bcc41291fa47454dd670df701b14ee9249156babeaac404cfe2c8d74338"
        ),
        text_column="text",
        classes=("negative", "positive"),
    ),
    "imdb": Dataset(
        template="{text} According to the movie review, judge whether it is Positive or Negative.",
        source=Download("imdb.jsonl", IMDB_FILE, sha256=None, from_parquet=True),
        text_column="text",
        classes=("negative", "positive"),
        per_label=1000,
    ),
    "sarcasm": Dataset(
        template=(
            "Task: Detect sarcasm, help me identify whether this sentence is sarcastic. First, we "
            "need to understand what sarcasm is. Sarcasm is a form of verbal irony, where the "
            "intended meaning of the words is the opposite of the literal meaning. In other words, "
            "the speaker is saying one thing but meaning the opposite. {text} Think carefully "
            "according to the sentence. Is there any sarcasm in this sentence? Please answer Yes "
            "or No."
        ),
        source=_authors_file(
            "sarcasm.json", "385967db361c036919a771b3703cc0ee8cbb16dd3ae5075df2b218e213ea58d1"
        ),
        text_column="headline",
        classes=("not sarcastic", "sarcastic"),
        answers=("No", "Yes"),
        label_column="is_sarcastic",
        per_label=3000,
    ),
    "hateeval": Dataset(
        template="{text} According to the comment, tell whether they present hate speech or not.",
        source=_authors_file(
            "hateeval.tsv",
            "fdd34bf56f0afa744ee7484774d259d83a756033cd8049ded81bd55d2fcb1272",
            terms="HatEval is for non-commercial research only, and its text is offensive.",
        ),
        text_column="text",
        classes=("not hateful", "hateful"),
        answers=("No", "Yes"),
        label_column="HS",
        per_label=3000,
    ),
    "strategyqa": Dataset(
        template=(
            "Judge the question is true or false? Q: Will Queen Elizabeth be buried in the "
            "Pantheon? Let us think step by step. The stem of the sentence is Queen Elizabeth, "
            "burial, pantheon. Inference: First, the Pantheon is a church, so it is possible that "
            "she could be buried there. Second, Queen Elizabeth II is still alive, so she has not "
            "been buried yet. Third, even if she were to be buried in the Pantheon, it is unlikely "
            "that we would know about it ahead of time, so it is hard to say for sure. pred_ans: "
            "no. {text} Let us think step by step..."
        ),
        source=_authors_file(
            "StrategyQA_task.json",
            "60af9081fed20102fd8bb1e02dc7d9f12238efcba33e4c1a56b4d61cb6409803",
        ),
        text_column="input",
        classes=("no", "yes"),
        label_column="target_scores.Yes",
    ),
    "coinflip": Dataset(
        template=(
            "{text} According to the flipping process above, determine if a coin remains heads up "
            "after it is either flipped or left unflipped by individuals. Therefore, the answer "
            "(Yes or No) is?"
        ),
        source=_authors_file(
            "coin_flip.json", "68cf201737a1463ef6bed5419622805a8934d92bff6a28a9dfbf83be3135ba5a"
        ),
        text_column="question",
        classes=("no", "yes"),
        label_column="answer",
        label_values=("no", "yes"),
    ),
}


@dataclass(frozen=True)
class Questions:
    """A dataset without labels, whose rows are questions with a right `answer`."""

    template: str
    source: Callable[[], Table]


QUESTIONS = {
    "countries": Questions(
        # The solved example makes a base model answer with a country alone.
        template="Q: In which country is Rouen? A: France\nQ: In which country is {city}? A:",
        source=geography.questions,
    ),
}
NAMES = (*CATALOGUE, *QUESTIONS)


def usual_answers(dataset: str, classes: Sequence[str]) -> dict[str, str]:
    """The default answer for each class: the catalogue's word, or else the label itself."""
    words = {}
    if known := CATALOGUE.get(dataset):
        answers = known.answers or map(str.capitalize, known.classes)
        words = dict(zip(known.classes, answers, strict=True))
    return {label: words.get(label, label) for label in classes}


def is_confidential(name: str) -> bool:
    """Whether a dataset's terms keep its text out of what a run writes."""
    sources = (CATALOGUE[each].source for each in members(name) if each in CATALOGUE)
    return any(isinstance(source, Download) and source.terms for source in sources)
