"""The words alone, which see the LLM's tokens too."""

import json
from pathlib import Path

from cd_lightning import load, probe
from tests.first_letters import QUIET

STEMS = [f"{a}{b}{c}" for a in "bdfgk" for b in "aeiou" for c in "lmnr"]


def test_an_ending_that_is_a_token_of_its_own_is_lexical(llama):
    texts = [f"{stem}{ending}" for stem in STEMS for ending in ("zz", "qq")]
    run = probe(texts, [0, 1] * len(STEMS), llm=llama, test_size=0.4, **QUIET)
    assert (run.baselines.text, run.beats_text, run.verdict.type) == (1, None, "lexical")


def test_so_it_is_with_a_label_on_every_word(fit):
    rows = [{"tokens": [f"{stem}zz", f"{stem}qq"], "tags": ["z", "q"]} for stem in STEMS]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert load(fit("--data.dataset", "a.jsonl")).baselines.text == 1
