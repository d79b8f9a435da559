"""What Jin et al. 2025 found, to stand beside what a report finds."""

from statistics import fmean

ANCHORS = ("LLaMA3-8B-Instruct", "GPT-4o-mini", "Qwen2-7B-Instruct")
TABLE_5 = {
    "cities": (0.7687, 0.9973, 0.9953),
    "common_claim": (0.5606, 0.6905, 0.6950),
    "counterfact": (0.5277, 0.7990, 0.8110),
    "stsa": (0.9030, 0.9211, 0.9108),
    "imdb": (0.9365, 0.9370, 0.9405),
    "sarcasm": (0.6575, 0.6770, 0.6445),
    "hateeval": (0.7640, 0.7300, 0.7952),
    "strategyqa": (0.7035, 0.8803, 0.5069),
    "coinflip": (0.5080, 0.7620, 0.5060),
}


def mean_accuracy(dataset: str) -> float | None:
    """The anchors' mean accuracy on a dataset, from the paper's table 5.

    It matches table 2 but for hateeval, where the paper prints 0.7640 and the mean is 0.7631.
    """
    return fmean(TABLE_5[dataset]) if dataset in TABLE_5 else None
