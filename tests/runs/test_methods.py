"""The paragraph of methods says what the run did, and nothing that it did not."""

import numpy as np
import pandas as pd
import pytest

from cd_lightning import __version__, probe

pytestmark = pytest.mark.draws

ROWS = pd.DataFrame(
    {
        "text": [f"The city of {number}" for number in range(40)],
        "label": ["a", "b"] * 20,
        "size": np.linspace(0, 1, 40),
        "family": np.arange(40) // 2,
        "part": ["train"] * 30 + ["test"] * 10,
    }
)


@pytest.mark.parametrize(
    ("flags", "said", "unsaid"),
    [
        (
            {},
            [
                "feed-forward block in each of its 3 layers, at the last token",
                "all 40 rows by 5-fold",
                "variance was doubled",
                f"cd_lightning {__version__},",
                "λ = 1",
            ],
            ["groups", "The prompt", "class weights", "test for use"],
        ),
        (
            {"standardize": False, "l2": [0.1, 1], "group_column": "family", "folds": 2},
            ["raw states", "chosen by cross-validation", 'same "family"', "2-fold", "test groups"],
            ["standardized", "λ ="],
        ),
        (
            {"probe": "mean_difference", "statistics": False, "split_column": "part"},
            ["nearest-class-mean", 'tested on 10 others, as the column "part"'],
            ["penalty", "bootstrap", "bag-of-words", "seed", "doubled"],
        ),
        (
            {"task": "regression", "label_column": "size", "site": "residual", "pooling": "mean"},
            ["ridge regression", "cross-validation", "residual", "all tokens, averaged", "R²"],
            ["logistic", "λ ="],
        ),
        (
            {"template": "Q: {text}\nA:", "random_weights": True},
            [r'"Q: {text}\nA:"', "untrained"],
            [],
        ),
    ],
)
def test_the_paragraph_follows_the_settings(flags, said, unsaid, llama):
    methods = probe(ROWS, llm=llama, progress=False, **flags).methods
    assert [each for each in said if each not in methods] == []
    assert [each for each in unsaid if each in methods] == []
    assert str(llama) not in methods


def test_given_states_claim_no_llm():
    states = np.random.default_rng(0).normal(size=(40, 2, 4))
    methods = probe(states=states, labels=ROWS.label, progress=False).methods
    assert methods.startswith("We probed precomputed states of 2 layers.")
    assert "bag-of-words" not in methods
