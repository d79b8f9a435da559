"""Greedy decoding by plain passes, one prompt at a time, and questions for the tiny model."""

import csv
import re
from functools import cache

import torch
from sklearn.metrics import roc_auc_score

from cd_lightning.data import geography
from tests import tiny

TEMPLATE = "Q: Where is {question}? A:"
NEW_TOKENS = 4
FLAGS = ("--data.template", TEMPLATE, "--data.reference_column", "answer")
FLAGS += ("--data.max_new_tokens", NEW_TOKENS)
OPTIONS = {"template": TEMPLATE, "reference_column": "answer", "max_new_tokens": NEW_TOKENS}
NEVER_SAID = "qqqqqq"


@torch.no_grad()
def greedy(model, ids, most, end_tokens=(0,)):
    """The likeliest next tokens, with any end token, and their log-probabilities."""
    tokens = []
    log_probs = []
    while len(tokens) < most and not set(tokens) & set(end_tokens):
        logits = model(torch.tensor([[*ids, *tokens]]), use_cache=False).logits[0, -1]
        tokens.append(int(logits.argmax()))
        log_probs.append(float(logits.log_softmax(-1).max()))
    return tokens, log_probs


def either_way(is_right, confidences):
    """The AUC of a confidence or of its negative, whichever is higher."""
    auc = roc_auc_score(is_right, confidences)
    return max(auc, 1 - auc)


def cities(count=None):
    return geography.statements().texts("city")[::2][:count]


@cache
def questions(count=60):
    """Rows of which the default tiny model gets every other right, with what it says to each.

    Responses with an end token, a line end or an unprintable character are passed over.
    """
    model = tiny.model()
    tokenizer = tiny.tokenizer()
    rows = []
    for city in cities():
        ids = tokenizer(TEMPLATE.format(question=city))["input_ids"]
        tokens, log_probs = greedy(model, ids, NEW_TOKENS)
        said = tokenizer.decode(tokens)
        pieces = [tokenizer.decode([token]).strip() for token in tokens]
        if min(tokens) > 1 and all(pieces) and said.isprintable() and re.search("[a-z]{2}", said):
            answer = NEVER_SAID + city if len(rows) % 2 else said.strip()
            known = {"ids": ids, "tokens": tokens, "confidence": sum(log_probs) / len(tokens)}
            rows.append({"question": city, "answer": answer, "said": said.strip(), **known})
        if len(rows) == count:
            return rows
    raise AssertionError("too few usable responses")


def columns(rows):
    return {name: [row[name] for row in rows] for name in ("question", "answer")}


def write_rows(path, rows, names=("question", "answer")):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, names, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path
