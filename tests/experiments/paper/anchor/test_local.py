import json
from pathlib import Path

import pytest
import torch
import yaml
from sklearn.metrics import roc_auc_score

from cd_lightning.cli import main
from cd_lightning.data.catalogue import JUDGE
from cd_lightning.llm.weights import loading
from tests import tiny
from tests.run_folders import rows_of, table

CHAT = "{{ bos_token }}<u>{{ messages[0].content }}</u>{% if add_generation_prompt %}<a>{% endif %}"
RUN = Path("lightning_logs/version_0")


def anchor(llm, *flags):
    main(["anchor", "--data.llm", llm, "--device", "cpu", "--data.limit", "20", *flags])


@torch.no_grad()
def plain_odds(model, tokenizer, ids):
    """The probabilities of False and of True, from the whole model on one prompt."""
    odds = model(torch.tensor([ids])).logits[0, -1].double().softmax(0)
    spellings = [[w, f" {w}", w.lower(), f" {w.lower()}"] for w in ("False", "True")]
    firsts = [{tokenizer.encode(s, add_special_tokens=False)[0] for s in own} for own in spellings]
    own = (firsts[0] - firsts[1], firsts[1] - firsts[0])
    return [sum(float(odds[t]) for t in each if tokenizer.decode(t).strip()) for each in own]


def assert_equals_the_plain_pass(folder, model, tokenizer, encode, limit=20):
    right = 0
    odds = []
    rows = rows_of("geography", limit=limit)
    for row, stored in zip(rows, table(folder / "answers.csv"), strict=True):
        prompt = JUDGE.format(text=row.text) + "\nAnswer with one word: True or False."
        false, true = plain_odds(model, tokenizer, encode(prompt))
        found = [float(stored[f"probability_{label}"]) for label in (0, 1)]
        assert found == pytest.approx([false, true], rel=1e-3)
        assert (int(stored["id"]), int(stored["answer"])) == (row.id, true > false)
        right += (true > false) == row.label
        odds.append(found[1] / found[0])
    scored = json.loads((folder / "anchor.json").read_text())
    assert scored["accuracy"] == right / limit
    assert scored["auc"] == pytest.approx(roc_auc_score([row.label for row in rows], odds))


@pytest.mark.parametrize(
    ("family", "changes"),
    [("llama", {}), ("gemma2", {"final_logit_softcapping": 0.1}), ("opt", {}), ("gpt2", {})],
)
def test_the_probabilities_are_those_of_the_whole_model_on_its_chat(family, changes):
    tokenizer = tiny.tokenizer()
    (Path(tiny.save("llm", family, **changes)) / "chat_template.jinja").write_text(CHAT)
    anchor("llm")
    assert_equals_the_plain_pass(
        RUN,
        tiny.model(family, **changes),
        tokenizer,
        lambda prompt: tokenizer.encode(f"<u>{prompt}</u><a>"),
    )
    codes = [each["code"] for each in json.loads((RUN / "anchor.json").read_text())["warnings"]]
    assert "other_words" in codes
    assert not {"no_chat_template", "slow_path"} & set(codes)


def test_a_rerun_loads_no_model_and_new_weights_are_asked_anew(monkeypatch, capsys):
    anchor(tiny.save("llm"))
    assert "has no chat template" in capsys.readouterr().out
    with monkeypatch.context() as patched:
        patched.delattr(loading, "load_llm")
        anchor("llm")
    assert "Asked 0 new" in capsys.readouterr().out
    assert table(RUN / "answers.csv") == table(RUN.with_name("version_1") / "answers.csv")
    anchor(tiny.save("llm", seed=1))
    assert "Asked 20 new" in capsys.readouterr().out


def test_a_sweep_probes_and_asks_one_model(llama, capsys):
    dataset = {"data.dataset": "geography", "answers": ["true=True"]}
    flags = {"data.limit": 20, "model.statistics": False, "trainer.accelerator": "cpu"}
    llms = [{"name": "m", "data.llm": llama}]
    content = {"flags": flags, "models": llms, "anchors": llms, "datasets": [dataset]}
    Path("s.yaml").write_text(yaml.safe_dump(content))
    main(["sweep", "--config", "s.yaml", "--dry_run"])
    assert capsys.readouterr().out.splitlines()[2].split()[:2] == ["m/geography/anchor", "20"]
    for _ in range(2):
        main(["sweep", "--config", "s.yaml"])
    assert capsys.readouterr().out.count("(done before)") == 2
    folder = Path("lightning_logs/s/m/geography/anchor")
    tokenizer = tiny.tokenizer()
    assert_equals_the_plain_pass(folder, tiny.model(), tokenizer, tokenizer.encode)


def test_a_model_without_a_head_of_its_own_is_refused():
    with pytest.raises(SystemExit, match="no decoder"):
        anchor(tiny.save("bert", "bert"))
    tiny.save("bare", tie_word_embeddings=False)
    tiny.model(tie_word_embeddings=False).model.save_pretrained("bare")
    with pytest.raises(SystemExit, match=r"missing .* lm_head"):
        anchor("bare")
