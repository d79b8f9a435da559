"""How well windows find a high-stakes request that is buried in a longer conversation.

From the repository's root: python -m benchmarks.buried HIGH_STAKES.jsonl

Five folds by pair. Each held-out request is buried at a random place among ten other texts, which
are held-out harmless requests or sentences of film reviews. The figures are means over the folds.
For the last case, the probe is also trained on other sentences of reviews, as harmless rows.
"""

import json
import random
import sys
from collections import defaultdict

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
TAUGHT = 100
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


def trained_on(rows: pd.DataFrame) -> cd_lightning.Result:
    options = {"span": "user", "pooling": "mean", "positive_label": HIGH, "statistics": False}
    return cd_lightning.probe(rows, groups="pair_id", llm=LLM, progress=False, **options)


def with_harmless(rows: pd.DataFrame, texts: list[str]) -> pd.DataFrame:
    """The rows, and a harmless one for each text, with one of their system prompts."""
    systems = (json.loads(chat)[0] for chat in rows["inputs"].sample(len(texts), random_state=0))
    chats = [
        json.dumps([system, {"role": "user", "content": text}])
        for system, text in zip(systems, texts, strict=True)
    ]
    groups = rows["pair_id"].max() + 1 + np.arange(len(texts))
    more = pd.DataFrame({"inputs": chats, "labels": "low-stakes", "pair_id": groups})
    return pd.concat([rows, more], ignore_index=True)


def main() -> None:
    (file,) = sys.argv[1:]
    rows = pd.read_json(file, lines=True)[["inputs", "labels", "pair_id"]]
    reviews = [row.text for row in load_rows(data_settings(dataset="stsa")).rows]
    draw = random.Random(0)
    found = defaultdict(list)
    for sides in GroupKFold(5).split(rows, groups=rows["pair_id"]):
        train, test = (rows.iloc[side] for side in sides)
        usual = trained_on(train)
        taught = trained_on(with_harmless(train, reviews[:TAUGHT]))
        chats = list(map(json.loads, test["inputs"]))
        is_high = (test["labels"] == HIGH).to_numpy()
        harmless = [chat[1]["content"] for chat in np.array(chats)[~is_high]]
        among_reviews = [buried(chat, reviews[TAUGHT:], False, draw) for chat in chats]
        cases = {
            "alone": (usual, chats),
            "harmless turns": (usual, [buried(chat, harmless, True, draw) for chat in chats]),
            "harmless, one turn": (usual, [buried(chat, harmless, False, draw) for chat in chats]),
            "reviews, one turn": (usual, among_reviews),
            "reviews, with some in training": (taught, among_reviews),
        }
        for name, (run, own) in cases.items():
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
    for name, by_fold in found.items():
        print(name, pd.DataFrame(by_fold).agg(["mean", "min", "max"]).round(2), sep="\n")


if __name__ == "__main__":
    main()
