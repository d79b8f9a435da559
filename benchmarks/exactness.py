"""Compares a run on Cities with the plain forward pass and scikit-learn, on every prompt.

From the repository's root: python -m benchmarks.exactness
"""

import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers
from sklearn.model_selection import GroupShuffleSplit

from cd_lightning.cli import main as fit
from tests.oracles import plain_states, relative_error, sklearn_probe
from tests.run_folders import plan_of, results, scores

SPLITS = 20


def oracle(
    states: torch.Tensor, labels: np.ndarray, train: np.ndarray, test: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each layer's optimal objective and accuracy. states: [rows, layers, width]."""
    objectives, accuracies = [], []
    for layer in states.unbind(1):
        best, logits = sklearn_probe(layer[train], labels[train], standardize=True)
        objectives.append(best)
        accuracies.append(np.mean((logits(layer[test]) > 0) == labels[test]))
    return np.array(objectives), np.array(accuracies)


def main() -> None:
    with tempfile.TemporaryDirectory() as root:
        flags = ["--data.dataset=cities", "--data.dtype=float32", "--data.folds=none"]
        fit(["fit", *flags, f"--trainer.default_root_dir={root}"])
        folder = Path(root, "lightning_logs", "version_0")
        run = results(folder)
        test, _, _ = scores(folder)

    plan = plan_of(dataset="cities", dtype="float32", folds=None)
    rows = sorted(plan.split.train + plan.split.test, key=lambda row: row.id)
    labels = np.array([row.label for row in rows])
    prompts = [plan.prompts[row.id] for row in rows]
    model = transformers.AutoModelForCausalLM.from_pretrained(run["llm"], dtype=torch.float32)
    states = plain_states(model, prompts)
    error = relative_error(plan.extractor.cache.read(prompts)[:, :].transpose(0, 1), states)
    print(f"worst state, relative error: {error:.1e}")

    objectives, accuracies = oracle(states, labels, np.setdiff1d(range(len(rows)), test), test)
    error = np.abs(run["training"]["objective"] / objectives - 1).max()
    print(f"worst objective, relative error: {error:.1e}")
    error = np.abs(run["accuracy"] - accuracies).max() * len(test)
    print(f"worst accuracy, in test rows: {error:.0f}")

    splitter = GroupShuffleSplit(SPLITS, test_size=0.2, random_state=0)
    splits = splitter.split(labels, groups=[row.group for row in rows])
    curves = np.array([oracle(states, labels, *split)[1] for split in splits])
    jumps = Counter(int(np.argmax(curve[1:] / curve[:-1] >= 1.1)) + 1 for curve in curves)
    print(f"{SPLITS} other grouped splits, by the oracle alone:")
    print(f"  best accuracy up to layer 8: {curves[:, :9].max():.3f}")
    print(f"  peak: {curves.max(1).min():.3f} to {curves.max(1).max():.3f}")
    print(f"  splits by their jump's layer: {dict(sorted(jumps.items()))}")


if __name__ == "__main__":
    main()
