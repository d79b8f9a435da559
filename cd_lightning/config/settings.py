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
        "The model to probe: its name on the Hugging Face Hub, or its folder.",
        departure=None,
    )
    dataset: str = setting(
        "geography",
        Tag.ROWS | Tag.NAME,
        "Your file, a dataset on the Hub (owner/name), or a built-in dataset's name. Files may be "
        "CSV, TSV, JSON, JSON Lines, Parquet, xlsx, CoNLL-U, text with a label on each line, or a "
        "saved dataset's folder. Built in are geography, agreement, indirect_object, countries, "
        "and those of the Concept Depth paper: cities, common_claim, counterfact, stsa, imdb, "
        "sarcasm, hateeval, strategyqa, coinflip. A list, such as [a.csv,b.csv], combines their "
        "rows.",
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
        "default a built-in dataset's own template, and otherwise {text}.",
        parse=checks.template,
        departure=None,
    )
    noise: bool = setting(
        False,
        Tag.STATES | Tag.PORTABLE,
        'Put "aaa " or "bbb " at random before each text, as in the Concept Depth paper\'s '
        "ablation.",
        departure="noise",
    )
    dtype: str = setting(
        "auto",
        Tag.STATES | Tag.PORTABLE | Tag.LOADING,
        "The precision that the model runs in. auto is float32 on a CPU, and the checkpoint's own "
        "dtype on a GPU.",
        accepts=Literal["auto", "float32", "bfloat16", "float16"],
        departure=None,
    )
    quantization: Literal["int8", "nf4"] | None = setting(
        None,
        Tag.STATES | Tag.LOADING,
        "Quantize the model's weights with bitsandbytes.",
        departure="{value}",
    )
    site: str = setting(
        None,
        Tag.STATES | Tag.READ,
        "Where in each layer the hidden state is read: mlp_input (the input of the MLP, or "
        "MLP block), residual (the residual stream after the layer), or the name of a "
        "submodule, whose output is read. By default mlp_input, or residual in a run with "
        "edits.",
        accepts=str | None,
        usual=PAPERS_SITE,
    )
    span: str = setting(
        "prompt",
        Tag.STATES | Tag.READ,
        "Which tokens are read: the whole prompt (prompt), a template field such as text, a "
        "column's value where it occurs in the text, the last turn of a role (user or assistant), "
        "or the model's own response (response, which needs --data.reference_column).",
    )
    span_start_column: str | None = setting(
        None,
        Tag.STATES | Tag.NAME,
        "If --data.span names a column: another column, which gives the character offset (from 0) "
        "at which the span starts in the text.",
        departure=None,
    )
    occurrence: Literal["first", "last"] | None = setting(
        None,
        Tag.STATES | Tag.NAME,
        "If --data.span names a column whose value occurs more than once in a text: which "
        "occurrence to read. By default such a row stops the run.",
        departure=None,
    )
    pooling: Literal["last", "first", "mean", "max"] | None = setting(
        None,
        Tag.STATES | Tag.READ,
        "How the hidden states of the span's tokens are pooled into one vector. By default last, "
        "or mean for an encoder.",
        departure="{value} pooling",
        usual="last",
    )
    chat_template: bool = setting(
        False,
        Tag.STATES | Tag.PORTABLE,
        "Send each prompt as a user message in the model's chat template.",
        departure="chat template",
    )
    chat_arguments: dict[str, Any] | None = setting(
        None,
        Tag.STATES | Tag.PORTABLE,
        "Keyword arguments for the model's chat template, such as {enable_thinking: false}.",
        parse=checks.by_name,
    )
    special_tokens: Literal["standard", "keep_eos", "unchanged"] | None = setting(
        None,
        Tag.STATES | Tag.PORTABLE | Tag.NAME,
        "Which BOS and EOS tokens a prompt gets. standard, the default, gives it exactly one BOS "
        "if the model expects one, and drops an EOS that a decoder's tokenizer appends. keep_eos "
        "keeps that EOS. unchanged keeps whatever the tokenizer or the chat template produces.",
        departure=None,
    )
    max_tokens: int | None = setting(
        None,
        Tag.STATES | Tag.PORTABLE,
        "Truncate texts so that a prompt has at most this many tokens. By default the model's "
        "context length.",
        parse=checks.positive(int, "tokens"),
        departure=None,
    )
    max_new_tokens: int | None = setting(
        None,
        Tag.STATES | Tag.PORTABLE,
        "With --data.reference_column, the most tokens to generate for a response. By default 32, "
        "but the run stops and asks for a value if 32 cuts off many answers.",
        parse=checks.positive(int, "tokens"),
        usual=DEFAULT_NEW_TOKENS,
    )
    stop: list[str] | None = setting(
        None,
        Tag.STATES | Tag.PORTABLE,
        "With --data.reference_column, the stop string or strings that end a response. By default "
        "the first newline after some text, and in a chat none.",
        accepts=str | list[str] | None,
        parse=checks.stops,
    )
    random_weights: bool = setting(
        False,
        Tag.STATES | Tag.LOADING,
        "As a control, use the model's architecture with random, untrained weights.",
        departure=None,
    )
    text_column: str | None = setting(
        None,
        Tag.ROWS,
        "The column that holds the texts. By default it is found by its name, such as text.",
    )
    label_column: str | list[str] | None = setting(
        None,
        Tag.ROWS,
        "The column that holds the labels. By default it is found by its name, such as label. "
        "Regression also takes a list, such as [latitude,longitude].",
        parse=checks.columns,
    )
    baseline_column: str | None = setting(
        None,
        Tag.ROWS | Tag.SPLIT,
        "A column with your own score for each row, such as a judge model's, as a baseline for "
        "the probes.",
    )
    task: Literal["classification", "regression"] | None = setting(
        None,
        Tag.ROWS,
        "Whether the labels are classes, or numbers for ridge regression to predict. By default "
        "classes, but labels that look like quantities, sets of labels or typos then stop the run "
        "until you pass this flag.",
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
        'The model\'s expected continuation for each label, such as {singular: " is", plural: '
        '" are"}. With it, `fit` also edits the hidden states at each layer, to find where the '
        "model uses the concept. auto takes a built-in dataset's answers. An answer may name "
        "columns in braces. For rows without labels, `trace` takes a single answer, such as "
        '" {capital}".',
        # str comes first, so that " Yes" stays a string. The other types are accepted only so that
        # the check, and not the parser, refuses them and says what to do.
        accepts=dict[Any, Label | list[Label] | dict[Any, Any]] | list[Any] | str | None,
        parse=checks.answers,
    )
    subset: str | None = setting(
        None,
        Tag.ROWS,
        "Which part of the source to read: a sheet of a workbook, the key of a list in a JSON "
        "file, or a Hub dataset's configuration, split, or configuration/split.",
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
        "Use one train/test split instead of cross-validation, with this fraction of the rows for "
        "testing. A single split has 0.2 by default.",
        parse=checks.share,
    )
    group_column: str | None = setting(
        None,
        Tag.ROWS | Tag.SPLIT,
        "Rows with the same value in this column stay on one side of the train/test split. By "
        "default the dataset's own groups, if it has any. Pass none to split row by row.",
    )
    split_column: str | None = setting(
        None,
        Tag.ROWS | Tag.SPLIT,
        "A column that marks each row as train or test, to use instead of a random split.",
    )
    folds: int | Literal["auto"] | None = setting(
        "auto",
        Tag.ROWS | Tag.SPLIT,
        "Cross-validate with this many folds, so that every row is tested once. The default, "
        "auto, uses 5 folds if there are under 5,000 rows and under 2,000 groups, and otherwise "
        "one train/test split. Pass none to always use one split.",
        accepts=int | str | None,
        parse=checks.folds,
    )
    repeats: int | None = setting(
        None,
        Tag.ROWS | Tag.SPLIT,
        "Train and test on this many random splits, with consecutive seeds, to see how much the "
        "concept depth depends on the split.",
        parse=checks.repeats,
    )
    seed: int = setting(
        None,
        Tag.ROWS,
        "The seed for sampling, splitting, the bootstrap and the controls. By default the value "
        "of --seed_everything.",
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
        "Which of two labels is the positive class, for F1, probabilities and false-positive "
        "rates. By default the label that means yes, such as 1 or true, and otherwise the one "
        "that comes last in order.",
        accepts=Label | None,
    )
    rename: dict[str, str] | None = setting(
        None,
        Tag.ROWS,
        "Rename columns, such as {prompt: question}. Other flags then use the new names. In a "
        "file without a header, give the column's number: {1: question}.",
        accepts=dict[Any, str] | None,
        parse=checks.by_name,
    )
    encoding: str | None = setting(
        None, Tag.ROWS, "A text file's encoding. By default it is detected."
    )
    decimal_mark: Literal[".", ","] | None = setting(
        None,
        Tag.ROWS,
        "The decimal mark in a regression's targets, needed only if the numbers are ambiguous.",
    )
    missing_value: str | None = setting(
        None,
        Tag.ROWS,
        "The number that marks a missing target in a regression, such as -100. Pass none if every "
        "number is a real value. With none, a reference answer such as n/a is also kept.",
        accepts=str | int | float | None,
        parse=checks.missing_value,
    )
    prompt_column: str | None = setting(
        None,
        Tag.ROWS,
        "For contrast pairs (a good and a bad text in each row), the column with the prompt that "
        "precedes both texts. By default it is found by its name, such as prompt. Pass none to "
        "use no prompt.",
    )
    subject_column: str | None = setting(
        None,
        Tag.ROWS,
        "If the texts contain {}, the column whose value replaces it. By default subject. Pass "
        "none to keep the braces.",
    )
    answers_are_endings: bool = setting(
        False,
        Tag.ROWS | Tag.SPLIT,
        "Allow --data.answers without a leading space, which continue the prompt's last word.",
    )
    trust_remote_code: bool | None = setting(
        None,
        Tag.MACHINE,
        "Run the Python code that comes with the model. Read that code first. With false, "
        "transformers' own class for the model's type is used instead.",
    )
    device_map: DeviceMap | None = setting(
        None,
        Tag.MACHINE | Tag.LOADING,
        "Spread a large model over several GPUs, the CPU and the disk. It takes what "
        "transformers' device_map takes: a strategy such as auto, or a mapping from modules to "
        "devices.",
    )
    memory_gb: float | None = setting(
        None,
        Tag.MACHINE,
        "The gigabytes that each process may use for hidden states, generation and probe "
        "training, not counting the model's weights. States that do not fit are streamed from "
        "disk. By default 4, or half of a GPU's free memory.",
        parse=checks.positive(float, "gigabytes"),
    )
    data_dir: Path = setting(
        None,
        Tag.MACHINE,
        "The folder for the built-in datasets' files, which are downloaded if missing. By default "
        "the environment variable CD_LIGHTNING_DATA, or else a folder in your user cache.",
        accepts=str | Path | None,
    )
    cache_dir: Path = setting(
        None,
        Tag.MACHINE,
        "The folder for cached hidden states. By default the environment variable "
        "CD_LIGHTNING_CACHE, or else a folder in your user cache.",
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
        "The kind of probe: logistic regression, an MLP with one hidden layer, or the difference "
        "of the class means.",
        accepts=Literal[tuple(PROBES)],
        departure="{value} probe",
    )
    standardize: bool = setting(
        None,
        Tag.PROBES,
        "Scale every feature to unit variance on the training rows, so that a layer's score does "
        "not depend on the scale of its hidden states. By default true for logistic and ridge "
        "probes. The Concept Depth paper does not standardize.",
        accepts=bool | None,
        departure=None,
    )
    l2: float | list[float] | None = setting(
        None,
        Tag.PROBES,
        "The L2 penalty lambda, in mean cross-entropy + lambda/(2n) * |weights|^2. It equals "
        "scikit-learn's 1/C, or Ridge's alpha in regression. Given a list, each layer takes the "
        "value that does best in cross-validation on the training rows. By default 1, and for "
        "regression a list from 1e-4 to 1e8.",
        parse=checks.penalties,
    )
    l2_per_target: bool = setting(
        True,
        Tag.PROBES,
        "In a regression with several targets, choose the L2 penalty separately for each. With "
        "false they share one, which then suits the target with the largest scale.",
        departure="one l2 for all targets",
    )
    class_weight: ClassWeight | None = setting(
        "auto",
        Tag.PROBES,
        "Class weights in the loss: balanced (every label counts equally), a weight for each "
        "label, or null (every row counts equally). auto is balanced if the labels are "
        "imbalanced, and otherwise null.",
        parse=checks.class_weight,
        departure=None,
    )
    choose_layer: bool = setting(
        False,
        Tag.PROBES,
        "Choose the default layer for `predict` by cross-validation on the training rows, instead "
        "of taking the layer with the best test score. Passing a list as --model.l2 also does "
        "this.",
        departure=None,
    )
    metric: str = setting(
        "auto",
        Tag.PROBES | Tag.PORTABLE,
        "The score that determines the concept depth, the verdict and the default layer for "
        "`predict`, such as auc. auto is accuracy, but balanced_accuracy for imbalanced labels, "
        "auc for the model's own answers, and r2 for regression.",
        departure="by {value}",
    )
    statistics: bool = setting(
        True,
        Tag.PROBES | Tag.PORTABLE,
        "Compute confidence intervals, significance tests, a bag-of-words baseline, a control "
        "with shuffled labels, and the verdict. Pass false to save time.",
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
