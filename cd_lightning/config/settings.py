"""The `--data.*` and `--model.*` settings, less those that an experiment brings.

A new one needs a field here, and code that uses it.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from cd_lightning.config import checks
from cd_lightning.config.errors import InputError
from cd_lightning.config.fields import Tag, check_fields, setting
from cd_lightning.config.wording import shown
from cd_lightning.probes.kinds import PROBES, ProbeKind

if TYPE_CHECKING:
    from cd_lightning.data.label_kinds import LabelKind

DEFAULT_SEED = 0
DEFAULT_NEW_TOKENS = 32
PAPERS_L2 = 1.0
PAPERS_TEST_SIZE = 0.2
PAPERS_SITE = "mlp_input"
WHOLE_PROMPT = "prompt"
RESPONSE = "response"  # The span of the LLM's own response.
NONE = ("none", "None")  # As a column's name or a missing value, it says that there is none.
Label = str | int | float | bool  # YAML reads 1 and true as a number and a boolean.
ClassWeight = Literal["auto", "balanced"] | dict[str, float]
DeviceMap = Literal["auto", "balanced", "balanced_low_0", "sequential"] | dict[str, int | str]


@dataclass(frozen=True, kw_only=True)
class RecordedSettings:
    """The `--data.*` settings that a run records, with what was left open resolved."""

    llm: str = setting(
        "HuggingFaceTB/SmolLM2-135M",
        Tag.STATES | Tag.NAME | Tag.LOADING,
        "A model's name on the Hugging Face Hub, or its folder.",
        departure=None,
    )
    dataset: str = setting(
        "geography",
        Tag.ROWS | Tag.NAME,
        "Your file (CSV, TSV, JSON, JSON Lines, Parquet, xlsx, CoNLL-U, or lines of a label and a "
        "text), a saved dataset's folder, an owner/name on the Hub, an embedded one (geography, "
        "agreement, indirect_object, countries), or one of the paper's: cities, common_claim, "
        "counterfact, stsa, imdb, sarcasm, hateeval, strategyqa, coinflip. A list, such as "
        "[a.csv,b.csv], is their union.",
        accepts=str | list[str],
        parse=checks.datasets,
    )
    revision: str | None = setting(
        None,
        Tag.STATES | Tag.NAME | Tag.LOADING,
        "The model's branch, tag or commit on the Hub.",
        departure=None,
    )
    template: str | None = setting(
        None,
        Tag.STATES | Tag.PORTABLE,
        "The prompt, with {text} where a row's text goes, and other columns' names in braces. By "
        "default the dataset's own, and for a file the text alone.",
        parse=checks.template,
        departure=None,
    )
    noise: bool = setting(
        False,
        Tag.STATES | Tag.PORTABLE,
        'Put "aaa " or "bbb " before each text, as in the paper\'s ablation.',
        departure="noise",
    )
    dtype: str = setting(
        "auto",
        Tag.STATES | Tag.PORTABLE | Tag.LOADING,
        "What the LLM computes in. auto is float32 on a CPU, and the checkpoint's on a GPU.",
        accepts=Literal["auto", "float32", "bfloat16", "float16"],
        departure=None,
    )
    quantization: Literal["int8", "nf4"] | None = setting(
        None,
        Tag.STATES | Tag.LOADING,
        "Quantize the LLM's weights with bitsandbytes.",
        departure="{value}",
    )
    site: str = setting(
        None,
        Tag.STATES | Tag.READ,
        "Where each layer is read: mlp_input (the input of its feed-forward block, as in the "
        "paper), residual (its output), or a submodule's name, for that one's output. By "
        "default mlp_input, and with answers residual.",
        accepts=str | None,
        usual=PAPERS_SITE,
    )
    span: str = setting(
        "prompt",
        Tag.STATES | Tag.READ,
        "The tokens that are read: those of the whole prompt; of a template's field, such as text; "
        "of a column's value in the row's texts; of the last turn of user or assistant; or of the "
        "LLM's own response. That last one needs a reference column.",
    )
    span_start_column: str | None = setting(
        None,
        Tag.STATES | Tag.NAME,
        "If the span is a column's value, the column with the place of its first character in the "
        "text, from 0.",
        departure=None,
    )
    occurrence: Literal["first", "last"] | None = setting(
        None,
        Tag.STATES | Tag.NAME,
        "Which one is the span, where a column's value occurs twice in a row's texts. By default "
        "such a row is refused.",
        departure=None,
    )
    pooling: Literal["last", "first", "mean", "max"] | None = setting(
        None,
        Tag.STATES | Tag.READ,
        "How the span's tokens become one state. By default the last token's, as in the paper, and "
        "for an encoder their mean.",
        departure="{value} pooling",
        usual="last",
    )
    chat_template: bool = setting(
        False,
        Tag.STATES | Tag.PORTABLE,
        "Send the prompt as a user's turn in the model's chat template.",
        departure="chat template",
    )
    chat_arguments: dict[str, Any] | None = setting(
        None,
        Tag.STATES | Tag.PORTABLE,
        "Values for the model's chat template, such as {enable_thinking: false}.",
        parse=checks.by_name,
    )
    special_tokens: Literal["standard", "keep_eos", "unchanged"] | None = setting(
        None,
        Tag.STATES | Tag.PORTABLE | Tag.NAME,
        "standard, the default, gives a prompt one BOS if its model expects one, and a decoder's "
        "prompt no appended EOS. keep_eos keeps that EOS. unchanged takes what the tokenizer or "
        "the chat template gives.",
        departure=None,
    )
    max_tokens: int | None = setting(
        None,
        Tag.STATES | Tag.PORTABLE,
        "Cut texts so that a prompt has at most this many tokens. By default the LLM's context.",
        parse=checks.positive(int, "tokens"),
        departure=None,
    )
    max_new_tokens: int | None = setting(
        None,
        Tag.STATES | Tag.PORTABLE,
        "With a reference column, the most tokens of a response. By default 32, and the run is "
        "refused if that cuts off many answers.",
        parse=checks.positive(int, "tokens"),
        usual=DEFAULT_NEW_TOKENS,
    )
    stop: list[str] | None = setting(
        None,
        Tag.STATES | Tag.PORTABLE,
        "With a reference column, the text or texts at which a response ends. By default its first "
        "line end, and in a chat none.",
        accepts=str | list[str] | None,
        parse=checks.stops,
    )
    random_weights: bool = setting(
        False,
        Tag.STATES | Tag.LOADING,
        "As a control, use the LLM's architecture with untrained weights.",
        departure=None,
    )
    text_column: str | None = setting(
        None,
        Tag.ROWS,
        "The column of the texts. By default text, or another usual name.",
    )
    label_column: str | list[str] | None = setting(
        None,
        Tag.ROWS,
        "The column of the labels. By default label, or another usual name. Regression takes "
        "several too, such as [latitude,longitude].",
        parse=checks.columns,
    )
    baseline_column: str | None = setting(
        None,
        Tag.ROWS | Tag.SPLIT,
        "A column with a score of your own, such as a judge's, to compare the probes with.",
    )
    task: Literal["classification", "regression"] | None = setting(
        None,
        Tag.ROWS,
        "Whether the labels are classes, or numbers for ridge regression to predict. By default "
        "classes, but labels that look like quantities, sets or slips are then refused.",
    )
    classes: list[str] | None = setting(
        None,
        Tag.ROWS,
        "Use only the rows with these labels, such as [cat,dog]. By default all.",
        accepts=list[Label] | None,
        parse=checks.labels,
    )
    answers: str | dict[str, str | list[str]] | None = setting(
        None,
        Tag.ROWS | Tag.SPLIT,
        'How the LLM would go on for each label, such as {singular: " is", plural: " are"}, or '
        "auto for the dataset's own. An answer may name columns in braces. `fit` then edits each "
        "layer, to find where the concept is used. `trace` also takes one answer for rows without "
        'labels, such as " {capital}".',
        # str comes first, so that " Yes" stays a string. The other types are accepted only so that
        # the check, and not the parser, refuses them and says what to do.
        accepts=dict[Any, Label | list[Label] | dict[Any, Any]] | list[Any] | str | None,
        parse=checks.answers,
    )
    subset: str | None = setting(
        None,
        Tag.ROWS,
        "A workbook's sheet, a JSON file's list of rows, or a dataset's configuration, split, or "
        "configuration/split.",
    )
    limit: int | None = setting(
        None,
        Tag.ROWS,
        "Use a seeded, stratified sample of this many rows.",
        parse=checks.positive(int, "rows"),
    )
    test_size: float | None = setting(
        None,
        Tag.ROWS | Tag.SPLIT,
        "Make one split, with this share of the rows for testing. Without folds, a split has 0.2.",
        parse=checks.share,
    )
    group_column: str | None = setting(
        None,
        Tag.ROWS | Tag.SPLIT,
        "Rows with the same value in this column stay on one side of the split. By default the "
        "dataset's own groups; none splits by row, as the paper does.",
    )
    split_column: str | None = setting(
        None,
        Tag.ROWS | Tag.SPLIT,
        "A column of train and test, to use as the split in place of a random one.",
    )
    folds: int | Literal["auto"] | None = setting(
        "auto",
        Tag.ROWS | Tag.SPLIT,
        "Cross-validate with this many folds, so that every row is tested once. auto is five for "
        "under 5,000 rows in under 2,000 groups. none makes one split, as the paper does.",
        accepts=int | str | None,
        parse=checks.folds,
    )
    repeats: int | None = setting(
        None,
        Tag.ROWS | Tag.SPLIT,
        "Split the rows this many times, with the seed and those after it, to see how the concept "
        "depth moves with the training rows.",
        parse=checks.repeats,
    )
    seed: int = setting(
        None,
        Tag.ROWS,
        "Seeds the sample, the split, the resamples and the controls. By default the seed of "
        "seed_everything.",
        accepts=int | None,
        parse=checks.seed,
    )

    @property
    def label_columns(self) -> list[str]:
        if isinstance(self.label_column, str):
            return [self.label_column]
        return self.label_column or []

    @property
    def asks_for_folds(self) -> bool:
        """Whether there is a number of folds. `auto` becomes one when the rows are split."""
        return isinstance(self.folds, int)

    @property
    def split_seeds(self) -> list[int]:
        """The seed of the split, and those of any repeats."""
        return [(self.seed + step) % 2**32 for step in range(self.repeats or 1)]

    @property
    def pools_all_tokens(self) -> bool:
        return self.pooling in ("mean", "max")

    @property
    def tokens_in_words(self) -> str:
        """The tokens that are read, in words that can follow "at"."""
        tokens = "all tokens" if self.pools_all_tokens else f"the {self.pooling} token"
        return tokens if self.span == WHOLE_PROMPT else f'{tokens} of "{shown(self.span)}"'

    @property
    def needs_head(self) -> bool:
        """Whether the run needs the LLM's next tokens, and not only its states."""
        return bool(self.answers) or self.generates

    @property
    def reads_response(self) -> bool:
        """Whether the span is the LLM's own response, and no column or field of that name."""
        return self.generates and self.span == RESPONSE

    # An experiment's settings may override the rest, to change a default or to add a refusal.

    @property
    def generates(self) -> bool:
        """Whether the LLM responds to each prompt before the rows are split."""
        return False

    @property
    def usual_site(self) -> str:
        """The site that is read where none is given."""
        return PAPERS_SITE

    @property
    def is_judged_by_rank(self) -> bool:
        """Whether the default metric is one that judges only the order of the rows, as AUC does."""
        return False

    def label_kind(self, of_task: "LabelKind") -> "LabelKind":
        """How the rows get their labels, given the task's own way."""
        return of_task

    def check_flags(self) -> None:
        """Refuses flags that do not go together."""

    def beside(self, run: "RecordedSettings", is_labelled: bool) -> Self:
        """These settings of other rows, completed so that the probes of `run` can score them."""
        return self


@dataclass(frozen=True, kw_only=True)
class DataSettings(RecordedSettings):
    """The LLM, the dataset, and which hidden states are read."""

    # Of the next flags, a run records only the outcome: its classes and its rows' fingerprint.
    positive_label: str | None = setting(
        None,
        Tag.ROWS,
        "Of two labels, the one that F1, the probabilities and a false-positive rate are of. By "
        "default the one that says yes, or else the later one.",
        accepts=Label | None,
    )
    rename: dict[str, str] | None = setting(
        None,
        Tag.ROWS,
        "New names for columns, such as {prompt: question}. Other flags then use the new ones. In "
        "a file without a header, a column is named by its place: {1: question}.",
        accepts=dict[Any, str] | None,
        parse=checks.by_name,
    )
    encoding: str | None = setting(
        None, Tag.ROWS, "A text file's encoding. By default it is detected."
    )
    decimal_mark: Literal[".", ","] | None = setting(
        None, Tag.ROWS, "The decimal mark of a regression's targets, where the cells do not tell."
    )
    missing_value: str | None = setting(
        None,
        Tag.ROWS,
        "The number that stands for a missing target in a regression, such as -100; or none, if "
        "every number is a value. With none, a reference such as n/a is an answer too.",
        accepts=str | int | float | None,
        parse=checks.missing_value,
    )
    prompt_column: str | None = setting(
        None,
        Tag.ROWS,
        "Of contrast pairs, the column with what comes before both texts. By default prompt, or "
        "another usual name. none leaves it out.",
    )
    subject_column: str | None = setting(
        None,
        Tag.ROWS,
        "If the texts have {} in them, the column that fills it. By default subject. With none, "
        "the braces stay.",
    )
    answers_are_endings: bool = setting(
        False,
        Tag.ROWS | Tag.SPLIT,
        "Allow answers without a space before them, which go on with the prompt's last word.",
    )
    trust_remote_code: bool | None = setting(
        None,
        Tag.MACHINE,
        "Run the Python code that comes with the model. Read it first. With false, a model of a "
        "type that transformers knows runs as that type, whatever its own code would do.",
    )
    device_map: DeviceMap | None = setting(
        None,
        Tag.MACHINE | Tag.LOADING,
        "Spread a large LLM over several GPUs, the CPU and the disk: auto, another of "
        "transformers' ways, or a mapping from modules to devices.",
    )
    memory_gb: float | None = setting(
        None,
        Tag.MACHINE,
        "The memory that each rank may use for states, generation and training, beside the LLM. "
        "States that do not fit stream from disk. By default 4, or half of a GPU's free memory.",
        parse=checks.positive(float, "gigabytes"),
    )
    data_dir: Path = setting(
        None,
        Tag.MACHINE,
        "The folder of the datasets' files, which are downloaded there if absent. By default "
        "CD_LIGHTNING_DATA, or else a folder in your cache folder.",
        accepts=str | Path | None,
    )
    cache_dir: Path = setting(
        None,
        Tag.MACHINE,
        "The folder of cached hidden states. By default CD_LIGHTNING_CACHE, or else your cache "
        "folder.",
        accepts=str | Path | None,
    )

    def __post_init__(self) -> None:
        if self.seed is None:
            vars(self)["seed"] = os.environ.get("PL_GLOBAL_SEED", DEFAULT_SEED)
        vars(self)["site"] = self.site or self.usual_site
        check_fields(self, "data")
        vars(self)["cache_dir"] = _folder(self.cache_dir, "CD_LIGHTNING_CACHE")
        vars(self)["data_dir"] = _folder(self.data_dir, "CD_LIGHTNING_DATA", "data")
        if self.random_weights and (self.quantization or self.device_map):
            raise InputError(
                "--data.random_weights builds a named model on one device. It cannot be used with "
                "--data.quantization or --data.device_map."
            )
        has_own_split = self.split_column is not None
        if self.asks_for_folds and (has_own_split or self.test_size):
            raise InputError(
                "--data.folds tests every row. Leave out --data.split_column and --data.test_size."
            )
        if self.repeats and (self.asks_for_folds or has_own_split):
            raise InputError(
                "--data.repeats draws new splits. Leave out --data.folds and --data.split_column."
            )
        self.check_flags()

    @property
    def leaves_folds_open(self) -> bool:
        """Whether the rows decide on folds, since no flag asks for folds or for one split."""
        return self.folds == "auto" and not (self.split_column or self.test_size or self.repeats)


@dataclass(frozen=True, kw_only=True)
class ProbeSettings:
    """One probe per layer, all trained at once."""

    probe: str = setting(
        "logistic",
        Tag.PROBES,
        "Logistic regression, as in the paper; an MLP with one hidden layer; or the difference of "
        "the class means.",
        accepts=Literal[tuple(PROBES)],
        departure="{value} probe",
    )
    standardize: bool = setting(
        None,
        Tag.PROBES,
        "Scale every feature to unit variance on the training rows, so that the size of a layer's "
        "states cannot sway its score. By default true for logistic and ridge probes. The paper "
        "has false.",
        accepts=bool | None,
        departure=None,
    )
    l2: float | list[float] | None = setting(
        None,
        Tag.PROBES,
        "The paper's lambda, in mean cross-entropy + lambda/(2n) * |weights|^2. It equals 1/C in "
        "scikit-learn, and in regression alpha. From a list, each layer takes the one that does "
        "best in cross-validation on the training rows. By default 1, and for regression a wide "
        "list.",
        parse=checks.penalties,
    )
    l2_per_target: bool = setting(
        True,
        Tag.PROBES,
        "In a regression of several targets, choose lambda for each. With false they share one, "
        "which then suits the target with the largest numbers.",
        departure="one l2 for all targets",
    )
    class_weight: ClassWeight | None = setting(
        "auto",
        Tag.PROBES,
        "How much each label's rows count in the loss: balanced, so that all labels count alike, "
        "weights by label, or null, so that all rows count alike, as in the paper. auto is "
        "balanced where the labels are imbalanced, and else null.",
        parse=checks.class_weight,
        departure=None,
    )
    choose_layer: bool = setting(
        False,
        Tag.PROBES,
        "Choose the layer for predict by cross-validation on the training rows, as a list of l2 "
        "does too.",
        departure=None,
    )
    metric: str = setting(
        "auto",
        Tag.PROBES | Tag.PORTABLE,
        "The curve that the concept depth, the verdict and the layer for predict are read from, "
        "such as auc. auto is accuracy, balanced_accuracy where the labels are imbalanced, auc "
        "for the LLM's own answers, and r2 for regression.",
        departure="by {value}",
    )
    statistics: bool = setting(
        True,
        Tag.PROBES | Tag.PORTABLE,
        "Add intervals, the significant jump, the onset, a text baseline, a control with shuffled "
        "labels, and a verdict.",
        departure=None,
    )
    optimizer: str = setting(  # The flag takes an optimizer, and a run records its class's name.
        "StackedLBFGS",
        Tag.PROBES | Tag.PORTABLE,
        "A torch optimizer to use in place of the built-in L-BFGS, such as torch.optim.Adam. The "
        "objective stays the same, but may take far more epochs.",
        departure=None,
    )

    def __post_init__(self) -> None:
        if self.standardize is None:
            vars(self)["standardize"] = self.probe in PROBES and self.kind.standardizes
        check_fields(self, "model")
        if self.kind.has_loss:
            return
        if self.class_weight == "auto":
            vars(self)["class_weight"] = None
        if self.penalties != [1] or self.class_weight is not None:
            raise InputError(
                f"--model.probe {self.probe} has no loss and no penalty. Leave out "
                "--model.l2 and --model.class_weight."
            )

    @property
    def kind(self) -> ProbeKind:
        return PROBES[self.probe]

    @property
    def penalties(self) -> list[float]:
        return self.l2 if isinstance(self.l2, list) else [self.l2 or PAPERS_L2]

    @property
    def chooses_layer(self) -> bool:
        """Whether cross-validation on the training rows picks the layer for `predict`."""
        return self.choose_layer or len(self.penalties) > 1

    def for_labels(self, are_imbalanced: bool) -> Self:
        """The settings with a class weight of `auto` resolved."""
        if self.class_weight != "auto":
            return self
        return replace(self, class_weight="balanced" if are_imbalanced else None)


@dataclass(frozen=True, kw_only=True)
class Settings(ProbeSettings, RecordedSettings):
    """All that decided a run, as in its results.json."""

    def __post_init__(self) -> None:
        """Checks nothing: a model in memory, for one, may have a dtype that no flag takes."""


@dataclass(frozen=True)
class InMemory:
    """A notebook's objects, which stand in for the files that `dataset` and `llm` name.

    Attributes:
        states: [rows, layers, width], which stand in for the LLM. Their rows may lack texts.
        functions: Those that the user has passed for an experiment to call, by keyword.
    """

    table: Any = None
    model: Any = None
    tokenizer: Any = None
    states: Any = None
    has_texts: bool = True
    functions: Mapping[str, Callable[..., object]] = field(default_factory=dict)


def _folder(given: str | Path | None, variable: str, inside: str = "") -> Path:
    if chosen := given or os.environ.get(variable):
        return Path(chosen).expanduser()
    import platformdirs  # `make gpu-check` runs without it.

    return platformdirs.user_cache_path("cd_lightning") / inside
