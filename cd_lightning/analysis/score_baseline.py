"""What one number per row gives away, such as a judge's score: a model of that number alone."""

import numpy as np
from scipy.stats import rankdata
from sklearn.linear_model import LinearRegression, LogisticRegression
from threadpoolctl import threadpool_limits

from cd_lightning.analysis.arrays import Array, Integers

_C = 100.0  # One feature needs a penalty only where it separates the labels.


def score_logits(train: Array, labels: Integers, weights: Array, test: Array) -> Array:
    """Logistic regression on the scores' ranks: [logits, test rows]. `weights` are the classes'.

    By ranks, a long tail does no harm, and the AUC of two labels is the score's own.
    """
    ranks = rankdata(np.concatenate([train, test]))[:, None]
    ranks = (ranks - ranks.mean()) / len(ranks)
    present = np.unique(labels)
    logits = np.full((len(weights), len(test)), -50.0)  # For a class that no row has.
    logits[present] = 0
    if len(present) > 1:
        with threadpool_limits(1):
            model = LogisticRegression(C=_C).fit(ranks[: len(train)], labels, weights[labels])
        found = model.decision_function(ranks[len(train) :]).reshape(len(test), -1).T
        logits[present[-len(found) :]] = found
    return logits if len(weights) > 2 else np.diff(logits, axis=0)


def score_predictions(train: Array, targets: Array, test: Array) -> Array:
    """A straight line for each target. targets: [rows, targets] -> [targets, test rows]."""
    model = LinearRegression().fit(train[:, None], targets)
    return np.asarray(model.predict(test[:, None])).reshape(len(test), -1).T
