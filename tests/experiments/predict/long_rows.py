"""Probes of mean-pooled states on short rows, and far longer rows for them to scan."""

import numpy as np

from cd_lightning import probe
from tests import tiny
from tests.first_letters import CITIES, LABELS, QUIET, TEXTS

TRAINED = slice(80)
SHORT = TEXTS[80:]
LONG = [" ".join(SHORT[at : at + 6]) for at in range(0, 150, 5)]
CHAT = "{% for m in messages %}[{{ m.role }}]\n{{ m.content | trim }}\n{% endfor %}"


def trained(model, texts=TEXTS, tokenizer=None, **options):
    usual = {"pooling": "mean", "statistics": False, "folds": None, **QUIET}
    rows = {"labels": LABELS[TRAINED], "groups": CITIES[TRAINED]}
    if not isinstance(texts, dict):
        texts = texts[TRAINED]
    if not isinstance(model, str):
        usual["tokenizer"] = tokenizer or tiny.tokenizer()
    return probe(texts, llm=model, **rows, **usual | options)


def chat_tokenizer():
    tokenizer = tiny.tokenizer.__wrapped__()
    tokenizer.chat_template = CHAT
    return tokenizer


def chat(*contents):
    roles = ["user", "assistant"]
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(contents)]


def ids_of(text):
    return tiny.tokenizer()(text)["input_ids"]


def by_layer(table, row=0):
    """One row of `token_scores` as [layers, tokens]."""
    own = table[table.row == row]
    return np.array([group.score.to_numpy() for _, group in own.groupby("layer")])


def logits(table):
    return np.log(table.probability / (1 - table.probability)).to_numpy()


def best_window(scores, size):
    """The highest mean of `size` consecutive scores and its start, by trying each."""
    starts = range(max(1, len(scores) - size + 1))
    return max((np.mean(scores[start : start + size]), start) for start in starts)
