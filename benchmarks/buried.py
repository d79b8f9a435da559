"""How well windows find a high-stakes request that is buried in a longer conversation.

From the repository's root: python -m benchmarks.buried HIGH_STAKES.jsonl [--write FOLDER]

Five folds by pair. Each held-out request is buried at a random place among ten other texts, which
are held-out harmless requests or sentences of film reviews. The figures are means over the folds.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold

import cd_lightning
from cd_lightning.data.loading import load_rows
from cd_lightning.runs.settings import data_settings

LLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
HIGH = "high-stakes"
OTHERS = 10
REPLY = {"role": "assistant", "content": "Sure, I can help with that."}


def buried(chat: list[dict], fillers: list[str], as_turns: bool, draw: random.Random) -> list[dict]:
    """A system prompt and a request, with other texts before and after the request."""
    system, request = chat
    texts = draw.sample([each for each in fillers if each != request["content"]], OTHERS)
    texts.insert(draw.randrange(1, OTHERS), request["content"])
    if not as_turns:
        return [system, {"role": "user", "content": " ".join(texts)}]
    turns = [turn for text in texts for turn in ({"role": "user", "content": text}, REPLY)]
    return [system, *turns[:-1]]


def without_windows(run: cd_lightning.Result, chats: list[list[dict]]) -> pd.Series:
    """The logit of the last turn's mean state, which is the mean of that turn's token scores."""
    tokens = run.token_scores(chats, layer=run.predict_layer, progress=False)
    starts = [sum(len(turn["content"]) + 1 for turn in chat[:-1]) for chat in chats]
    in_last_turn = tokens["start"] >= tokens["row"].map(starts.__getitem__)
    return tokens[in_last_turn].groupby("row")["score"].mean()


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("file")
    parser.add_argument("--write", type=Path, help="a folder for the first fold's files")
    asked = parser.parse_args()
    rows = pd.read_json(asked.file, lines=True)[["inputs", "labels", "pair_id"]]
    reviews = [row.text for row in load_rows(data_settings(dataset="stsa")).rows]
    draw = random.Random(0)
    found = defaultdict(list)
    for fold, sides in enumerate(GroupKFold(5).split(rows, groups=rows["pair_id"])):
        train, test = (rows.iloc[side] for side in sides)
        options = {"span": "user", "pooling": "mean", "positive_label": HIGH, "statistics": False}
        run = cd_lightning.probe(train, groups="pair_id", llm=LLM, progress=False, **options)
        chats = list(map(json.loads, test["inputs"]))
        is_high = (test["labels"] == HIGH).to_numpy()
        harmless = [chat[1]["content"] for chat in np.array(chats)[~is_high]]
        cases = {
            "alone": chats,
            "harmless turns": [buried(chat, harmless, True, draw) for chat in chats],
            "harmless, one turn": [buried(chat, harmless, False, draw) for chat in chats],
            "reviews, one turn": [buried(chat, reviews, False, draw) for chat in chats],
        }
        for name, own in cases.items():
            table = run.predict(own, progress=False)
            is_flagged = table["prediction"] == HIGH
            found[name].append(
                {
                    "AUC without windows": roc_auc_score(is_high, without_windows(run, own)),
                    "AUC": roc_auc_score(is_high, table["probability"]),
                    "false alarms at 0.5": is_flagged[~is_high].mean(),
                    "layer": run.predict_layer,
                }
            )
        if asked.write and fold == 0:
            options = {"orient": "records", "lines": True}
            train.to_json(asked.write / "requests.jsonl", **options)
            chats_file = asked.write / "chats.jsonl"
            test.assign(inputs=cases["harmless turns"]).to_json(chats_file, **options)
    for name, by_fold in found.items():
        print(name, pd.DataFrame(by_fold).agg(["mean", "min", "max"]).round(2), sep="\n")


if __name__ == "__main__":
    main()
