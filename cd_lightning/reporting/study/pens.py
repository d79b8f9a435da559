"""The colour and the dashes of each model and variant, for all figures and the page."""

from cd_lightning.base.style import LineStyle, styles_for
from cd_lightning.reporting.study.records import Run, Study, by_model


class Pens:
    """A model keeps its colour throughout a report, and a variant its dashes."""

    def __init__(self, study: Study) -> None:
        self.models = styles_for([*by_model(study.runs), *(each.model for each in study.traces)])
        cells = [cell for cell in study.cells if len(cell) > 1]
        usual_first = [cell[0] for cell in cells] + [run for cell in cells for run in cell[1:]]
        self._variants = styles_for(run.variant for run in usual_first)
        self._with_variants = {(cell[0].model, cell[0].dataset) for cell in cells}

    def of_model(self, run: Run) -> LineStyle:
        return self.models[run.model]

    def of_variant(self, run: Run) -> LineStyle:
        """A run's line beside its variants. With only one model, the colour is free for them."""
        if (run.model, run.dataset) not in self._with_variants:
            return self.of_model(run)
        variant = self._variants[run.variant].number
        colour = self.of_model(run).number if len(self.models) > 1 else variant
        return LineStyle(colour, pattern=variant)
