"""All of a run's figures, as files."""

from collections.abc import Iterator

from cd_lightning.analysis.use import edited_tokens
from cd_lightning.base.records import METRIC_WORDS
from cd_lightning.config.wording import capitalized
from cd_lightning.reporting import style
from cd_lightning.reporting.details_plot import details_figure
from cd_lightning.reporting.plot import curve_figure, layer_bars
from cd_lightning.runs.record import RunRecord


def run_pictures(result: RunRecord) -> Iterator[style.Picture]:
    """The main figure first. They are to be drawn within `house_style`."""
    word, has_bands = METRIC_WORDS[result.metric], result.metric_band is not None
    has_bars = bool(layer_bars(result))
    has_effects = result.shown_effects is not None
    tokens = edited_tokens(result.settings)
    parts = {
        f"{capitalized(word)} by layer.": True,
        "The band is its 95% interval.": has_bands,
        "The dot marks the concept depth.": result.concept_depth is not None,
        "The bars beneath mark the layers that they name.": has_bars,
        f"Below: how far an edit at {tokens} moves the LLM's answers.": has_effects,
    }
    caption = " ".join(words for words, applies in parts.items() if applies)
    yield style.Picture("curve", caption, curve_figure(result))
    if result.settings.is_regression and result.scored:
        from cd_lightning.reporting.predicted_plot import predicted_figure  # Imports torch.

        caption = f"Predicted against true values, at layer {result.headline_layer}."
        yield style.Picture("predicted", caption, predicted_figure(result))
    right = (
        "the mean absolute error" if result.settings.is_regression else "the layer of each point"
    )
    yield style.Picture("details", f"All scores by layer, and {right}.", details_figure(result))


def pictures(result: RunRecord) -> dict[str, bytes]:
    """The figures as PNG and as PDF, by the files' names."""
    with style.house_style():
        drawn = run_pictures(result)
        kinds = ("png", "pdf")
        return {f"{each.name}.{kind}": each.rendered(kind) for each in drawn for kind in kinds}
