"""A run's method as a paragraph for a paper. It says what was done, and nothing of the results."""

from cd_lightning.config.settings import NONE, PAPERS_SITE, Settings
from cd_lightning.config.wording import counted
from cd_lightning.data.template import PLAIN
from cd_lightning.runs.files import METHODS
from cd_lightning.runs.record import Provenance, RunRecord, short
from cd_lightning.stats.bootstrap import FOLDS_VARIANCE, RESAMPLES
from cd_lightning.stats.metrics import METRICS
from cd_lightning.tasks import task_for

_SITES = {
    "residual": "the residual stream after each",
    PAPERS_SITE: "the input of the feed-forward block in each",
}
_POOLINGS = {"mean": ", averaged", "max": ", taking each feature's maximum"}


def run_methods(run: RunRecord) -> str:
    """The paragraph of a `fit` or a `test`."""
    settings = run.settings
    sentences = [
        on_states(settings, run.provenance, run.n_layers, tokens_in_words(settings)),
        on_prompts(settings, run.n_truncated),
        *(part.methods(run) for part in run.parts.values() if part.explains_labels),
        on_probes(settings, "layer"),
        _transfer(run) if run.transfer else on_split(settings, run.n_train, run.n_test),
        f"The concept depth is the first layer at which the isotonic fit of the test "
        f"{run.metric_words}, up to its peak, is halfway from chance to that peak.",
    ]
    if settings.statistics:
        sentences += [on_intervals(settings), _baselines(run)]
    if run.significance.variance_factor == FOLDS_VARIANCE:
        sentences.append(
            "Since the folds share training rows, the variance was doubled in these tests and in "
            "the scores' intervals."
        )
    sentences += [part.methods(run) for part in run.parts.values() if not part.explains_labels]
    return paragraph(sentences, run.provenance)


def methods_file(text: str) -> dict[str, bytes]:
    return {METHODS: f"{text}\n".encode(errors="replace")}


def paragraph(sentences: list[str], provenance: Provenance) -> str:
    version = provenance.versions["cd_lightning"]
    credit = f"We used cd_lightning {version}, which builds on Jin et al. (2025)."
    return " ".join([*filter(None, sentences), credit])


def on_states(settings: Settings, provenance: Provenance, layers: int, tokens: str) -> str:
    if not provenance.fingerprints.tokenizer:
        return f"We probed precomputed states of {counted(layers, 'layer')}."
    facts = [settings.dtype]
    if settings.revision:
        facts.insert(0, f"revision {settings.revision[:12]}")
    if settings.quantization:
        facts.append(f"quantized to {settings.quantization}")
    if settings.random_weights:
        facts.append("with untrained weights")
    site = _SITES.get(settings.site, f'the output of the module "{settings.site}" in each')
    return (
        f"We ran {short(settings.llm)} ({', '.join(facts)}) on {short(settings.dataset)}, and read "
        f"{site} of its {counted(layers, 'layer')}, at {tokens}."
    )


def tokens_in_words(settings: Settings) -> str:
    """The tokens that are read and how they are pooled, in words that can follow "at"."""
    return settings.tokens_in_words + _POOLINGS.get(str(settings.pooling), "")


def on_prompts(settings: Settings, n_truncated: int) -> str:
    sentences = []
    if settings.template not in (None, PLAIN):
        template = str(settings.template).replace("\n", "\\n")
        sentences.append(f'The prompt was "{template}".')
    if settings.chat_template:
        arguments = f", with {settings.chat_arguments}" if settings.chat_arguments else ""
        sentences.append(f"Prompts were put into the model's chat template{arguments}.")
    if settings.noise:
        sentences.append('Each text was preceded by "aaa " or "bbb ", at random.')
    if n_truncated:
        sentences.append(f"{counted(n_truncated, 'text')} had to be shortened.")
    return " ".join(sentences)


def on_probes(settings: Settings, each: str) -> str:
    states = "standardized" if settings.standardize else "raw"
    sentence = f"For each {each} we fitted {task_for(settings).probe_words(settings)} to the "
    sentence += f"{states} states"
    if settings.class_weight == "balanced":
        sentence += ", with balanced class weights"
    elif settings.class_weight:
        sentence += f", with the class weights {settings.class_weight}"
    if not settings.kind.has_loss:
        return f"{sentence}."
    if settings.l2 is not None and len(settings.penalties) == 1:
        return f"{sentence}, with an L2 penalty of λ = {settings.penalties[0]:g}."
    return f"{sentence}, with an L2 penalty chosen by cross-validation on the training rows."


def on_split(settings: Settings, n_train: int, n_test: int) -> str:
    rows = f"We trained on {counted(n_train, 'row')} and tested on {n_test:,} others"
    if settings.split_column:
        return f'{rows}, as the column "{settings.split_column}" divides them.'
    if settings.folds:
        rows = f"We scored all {n_test:,} rows by {settings.folds}-fold cross-validation"
    if _has_groups(settings):
        rows += f', keeping rows with the same "{settings.group_column}" on one side'
    return f"{rows} (seed {settings.seed})."


def _transfer(run: RunRecord) -> str:
    assert run.transfer is not None
    rows = counted(run.n_test, "row")
    if run.transfer.n_unseen == run.n_test:
        rows += " that they had not seen"
    sentence = f"The probes were trained on {short(run.transfer.trained_on)}, and tested on {rows}."
    if held_out := run.transfer.n_held_out:
        sentence += (
            f" Of these, {held_out:,} share a group or a prompt with a training row, and were "
            "scored by the probes of the cross-validation fold that held it out. So that the "
            f"folds can be pooled, {METRICS[run.task.ranking_metric].words} is of scores that are "
            "corrected for the shift of the mean state between the datasets."
        )
    return sentence


def on_intervals(settings: Settings) -> str:
    units = "groups" if _has_groups(settings) else "rows"
    return f"Intervals are 95%, from {RESAMPLES:,} bootstrap resamples of the test {units}."


def _baselines(run: RunRecord) -> str:
    methods = {"text": "a bag-of-words model"}
    methods |= {each.name: each.method for each in run.baseline_kinds}
    baselines = [words for name, words in methods.items() if run.baselines[name] is not None]
    return (
        f"Layers were compared with {' and with '.join(['chance', *baselines])}, by one-sided "
        "tests at 2.5% with Bonferroni's correction for the number of layers."
    )


def _has_groups(settings: Settings) -> bool:
    return settings.group_column not in (None, *NONE)
