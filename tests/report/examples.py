"""A result made by hand, with every awkward value."""

import numpy as np

from cd_lightning.base.records import ExtractionSummary, TrainingSummary
from cd_lightning.config.errors import Notice
from cd_lightning.config.settings import Settings
from cd_lightning.data.row_log import LeftOut, RowReport
from cd_lightning.runs.record import ByName, Fingerprints, Provenance, Rank
from cd_lightning.runs.result import Result
from cd_lightning.runs.scores import scores_as_csv
from cd_lightning.runs.settings import extended
from cd_lightning.stats.curve import Curve
from cd_lightning.stats.points import ScorePoint, depth_points
from cd_lightning.stats.scores import Scores
from cd_lightning.tasks import task_for

ACCURACY = [0.45, 0.6, 0.68, 0.6]
SCORES = Scores([7, 3], np.array([1, 0]), np.array([0, 1]), np.arange(8.0).reshape(4, 1, 2))
RESULT = Result(
    settings=extended(Settings)(
        llm=r"模型/$\nonsense$",
        revision=None,
        dataset="cities",
        classes=["false", "true"],
        template="{text}",
        chat_template=False,
        max_tokens=None,
        site="mlp_input",
        pooling="last",
        dtype="float32",
        quantization=None,
        limit=None,
        test_size=0.2,
        group_column="city",
        seed=0,
        subset=None,
        text_column="<b>text</b>",
        label_column="label",
        split_column=None,
        folds=None,
        noise=False,
        random_weights=False,
        probe="logistic",
        standardize=False,
        choose_layer=False,
        statistics=False,
        l2=1.0,
        class_weight=None,
        optimizer="StackedLBFGS",
    ),
    data=RowReport(11, 10, [5, 5], [LeftOut("without a label", 1, ["line 4"])], []),
    n_train=8,
    n_test=2,
    n_truncated=0,
    files={"test_scores.csv": scores_as_csv(SCORES, task_for(Settings()))},
    curves={
        "accuracy": Curve("accuracy", ACCURACY, 0.5),
        "balanced_accuracy": Curve("balanced_accuracy", ACCURACY, 0.5),
        "f1": Curve("f1", [None, 0.5, 0.6, 0.7]),
        "auc": Curve("auc", [0.5, 0.6, 0.7, None], 0.5),
    },
    points=depth_points(ACCURACY),
    metric="accuracy",
    concept_depth=ScorePoint(1, 0.25, 0.6),
    baselines=ByName(majority=0.5),
    state_scale=[1.0] * 4,
    extraction=ExtractionSummary(10, 9, 50, 12, 0.5),
    training=TrainingSummary(
        [True, True, True, False], [0.6] * 4, [0, 0, 0, None], [1.0] * 4, None, 5, 0.1
    ),
    warnings=[Notice("not_converged", "Short of the optimum.")],
    provenance=Provenance({"torch": "2"}, [Rank("cpu", 9, 8, 2)], Fingerprints(*"wtdsp")),
)
