"""The panel of a run's figure that shows the effect of the edits."""

from matplotlib.axes import Axes

from cd_lightning.base import style
from cd_lightning.base.style import GREY, RED
from cd_lightning.experiments.edits.record import Use
from cd_lightning.runs.figure import LABEL, draw_curve, mark_point
from cd_lightning.runs.record import RunRecord
from cd_lightning.stats.points import ScorePoint


def draw_effects(axes: Axes, result: RunRecord, use: Use) -> None:
    layers = result.n_layers
    effect = result.curves["effect"]
    control = style.heights(result.curves["random_effect"].values)
    draw_curve(axes, effect, RED, "Effect")
    axes.plot(control, "--", color=GREY, linewidth=0.9, label="Random direction")
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, -0.17), max(high, 1.05))
    at = (layers - 1, min(0, control[-1]))
    axes.annotate("random direction", at, (0, -3), ha="right", va="top", color=GREY, **LABEL)
    claim = "used" if use.within_groups else "changes the answer"
    # A point at the first or last layer says only that the use goes on beyond it, so it gets no
    # mark. If the use lasts to the last layer, its start is marked in any case.
    lasts_to_the_end = use.used_until is not None and use.used_until.layer == layers - 1
    marked = {}
    if use.used_from and (use.used_from.layer != 0 or lasts_to_the_end):
        marked["from"] = use.used_from
    if use.used_until and not lasts_to_the_end:
        marked["until"] = use.used_until
    for end, point in marked.items():
        score = effect.values[point.layer] or 0
        on_curve = ScorePoint(point.layer, point.depth, score, point.interval)
        mark_point(axes, on_curve, f"{claim} {end}", layers, is_falling=end == "until")
    axes.set_ylabel("Effect on logit difference")
    title = f"Edits at {result.settings.tokens_in_words}"
    axes.set_title(style.folded(title, style.COLUMN_LETTERS), parse_math=False)
