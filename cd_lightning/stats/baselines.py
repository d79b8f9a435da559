"""Models that see no states: of a text's words and tokens, and of one number for each row."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.stats import rankdata
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from threadpoolctl import threadpool_limits

from cd_lightning.data.scripts import WITHOUT_SPACES
from cd_lightning.stats.arrays import Array, Integers

# A word of a script with spaces, or any other character.
_WORD = rf"[^\W{WITHOUT_SPACES}]+|\S"
_TEXT_C = 10.0  # scikit-learn's default of 1 underfits TF-IDF rows, which have length 1.


class Document(NamedTuple):
    """A row's text, and the LLM's tokens for it, which show endings and letter case.

    `lengths` are any counts that the model is to know beside the words.
    """

    text: str
    tokens: Sequence[int] = ()
    lengths: Sequence[int] = ()


def text_logits(
    train: Sequence[Document],
    labels: Sequence[int],
    weights: Sequence[float],
    test: Sequence[Document],
) -> Array:
    """Logistic regression on TF-IDF features: [logits, rows]. `weights` are the classes'."""
    known, new = _features(train, test)
    classifier = LogisticRegression(C=_TEXT_C, class_weight=dict(enumerate(weights)), max_iter=1000)
    with threadpool_limits(1), warnings.catch_warnings():  # Its thread pools fight.
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", message="The number of unique classes")
        logits = classifier.fit(known, labels).decision_function(new)
    return np.asarray(logits).reshape(len(test), -1).T


def text_predictions(train: Sequence[Document], targets: Array, test: Sequence[Document]) -> Array:
    """Ridge regression on the same features. targets: [rows, targets] -> [targets, test rows]."""
    known, new = _features(train, test)
    with threadpool_limits(1):
        predicted = Ridge(tol=1e-8).fit(known, targets).predict(new)
    return np.asarray(predicted).reshape(len(test), -1).T


def _features(train: Sequence[Document], test: Sequence[Document]) -> tuple[Any, Any]:
    """The TF-IDF of the words and of the tokens, as sparse rows of length 1, and any lengths."""
    vectorizers = {"text": TfidfVectorizer(token_pattern=_WORD, sublinear_tf=True)}
    if any(each.tokens for each in train):
        vectorizers["tokens"] = TfidfVectorizer(analyzer=list, sublinear_tf=True)
    known = []
    new = []
    for part, vectorizer in vectorizers.items():
        known.append(vectorizer.fit_transform([getattr(each, part) for each in train]))
        new.append(vectorizer.transform([getattr(each, part) for each in test]))
    length = len(vectorizers) ** 0.5
    known = [each / length for each in known]
    new = [each / length for each in new]
    if train[0].lengths:
        edges = np.quantile([each.lengths for each in train], np.linspace(0, 1, 11), axis=0)
        known.append(_ramps(train, edges))
        new.append(_ramps(test, edges))
    return sparse.hstack(known, "csr"), sparse.hstack(new, "csr")


def _ramps(documents: Sequence[Document], edges: Array) -> Array:
    """How far each length has come between every two neighbouring `edges`, [edges, lengths].

    A linear model of these can follow any curve that is straight between the edges.
    """
    lengths = np.array([each.lengths for each in documents])[:, None]
    ramps = (lengths - edges[:-1]) / np.diff(edges, axis=0).clip(min=1)
    return np.asarray(ramps.clip(0, 1).reshape(len(documents), -1))


_SCORE_C = 100.0  # One feature needs a penalty only where it separates the labels.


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
            model = LogisticRegression(C=_SCORE_C).fit(ranks[: len(train)], labels, weights[labels])
        found = model.decision_function(ranks[len(train) :]).reshape(len(test), -1).T
        logits[present[-len(found) :]] = found
    return logits if len(weights) > 2 else np.diff(logits, axis=0)


def score_predictions(train: Array, targets: Array, test: Array) -> Array:
    """A straight line for each target. targets: [rows, targets] -> [targets, test rows]."""
    model = LinearRegression().fit(train[:, None], targets)
    return np.asarray(model.predict(test[:, None])).reshape(len(test), -1).T
