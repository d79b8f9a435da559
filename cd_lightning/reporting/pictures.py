"""All of a run's figures, as files."""

from collections.abc import Iterator
from functools import partial

from cd_lightning.analysis.metrics import METRICS
from cd_lightning.analysis.use import edited_tokens
from cd_lightning.base import style
from cd_lightning.config.wording import capitalized
from cd_lightning.reporting.details_plot import details_picture
from cd_lightning.reporting.plot import curve_figure, layer_bars
from cd_lightning.runs.record import RunRecord
from cd_lightning.runs.scores import stored_scores


def run_pictures(result: RunRecord) -> Iterator[style.Picture]:
    """Yields a run's figures, the main one first. Iterate inside `style.house_style`."""
    yield style.Picture("curve", curve_caption(result), curve_figure(result))
    if result.scores_csv:
        scores = partial(stored_scores, result)
        yield from result.task.pictures(scores, result.headline_layer, result.title)
    yield details_picture(result)


def pictures(result: RunRecord) -> dict[str, bytes]:
    """A run's figures as PNG and as PDF, by file name."""
    files: dict[str, bytes] = {}
    with style.house_style():
        for picture in run_pictures(result):
            files |= picture.files()
    return files


def curve_caption(result: RunRecord) -> str:
    sentences = [f"{capitalized(METRICS[result.metric].words)} by layer."]
    if result.headline.interval is not None:
        sentences.append("The band is its 95% interval.")
    if result.concept_depth is not None:
        sentences.append("The dot marks the concept depth.")
    if layer_bars(result):
        sentences.append("The bars beneath mark the layers that they name.")
    if result.shown_use is not None:
        tokens = edited_tokens(result.settings)
        sentences.append(f"Below: how far an edit at {tokens} moves the LLM's answers.")
    return " ".join(sentences)
