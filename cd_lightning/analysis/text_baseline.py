"""What the words alone give away: a model that never sees the LLM."""

import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, Ridge
from threadpoolctl import threadpool_limits

from cd_lightning.analysis.significance import Array

# A character of a script that has no spaces, a word, or a mark.
_TOKEN = r"[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]|\w+|[^\w\s]"
_C = 10.0  # Rows of length 1 are underfitted at 1.


def text_logits(
    train: Sequence[str], labels: Sequence[int], weights: Sequence[float], test: Sequence[str]
) -> Array:
    """Logistic regression on TF-IDF features: [logits, rows]. `weights` are the classes'."""
    words = TfidfVectorizer(token_pattern=_TOKEN, sublinear_tf=True)
    classifier = LogisticRegression(C=_C, class_weight=dict(enumerate(weights)), max_iter=1000)
    with threadpool_limits(1), warnings.catch_warnings():  # Its thread pools fight.
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", message="The number of unique classes")
        classifier.fit(words.fit_transform(train), labels)
        return (
            np.asarray(classifier.decision_function(words.transform(test))).reshape(len(test), -1).T
        )


def text_predictions(train: Sequence[str], targets: Array, test: Sequence[str]) -> Array:
    """Ridge regression on the same features. targets: [rows, targets] -> [targets, test rows]."""
    words = TfidfVectorizer(token_pattern=_TOKEN, sublinear_tf=True)
    with threadpool_limits(1):
        ridge = Ridge(tol=1e-8).fit(words.fit_transform(train), targets)
        return np.asarray(ridge.predict(words.transform(test))).reshape(len(test), -1).T
