import copy

import pytest
import torch

from cd_lightning import hidden_states
from cd_lightning.data.template import parse_template
from cd_lightning.llm.drafts import ChatTemplate
from cd_lightning.llm.prompts import PromptTokenizer
from cd_lightning.llm.special_tokens import SpecialTokens
from tests import tiny
from tests.oracles import relative_error
from tests.run_folders import faults, results

BOTH = "<bos> $A <eos>"
TEXT = "Oslo is in Peru."
OWN = tuple(tiny.tokenizer()(TEXT, add_special_tokens=False)["input_ids"])
BOS = (1,)
EOS = (0,)


def prompts(around=BOTH, template="{text}", text=TEXT, causal=True, chat=None, mode="standard"):
    tokenizer = copy.deepcopy(tiny.tokenizer(around))
    tokenizer.chat_template = chat and chat.replace("TURN", "{{ messages[0].content }}")
    special = SpecialTokens(tokenizer, mode, causal, bool(chat))
    chat = chat and ChatTemplate(tokenizer, for_conversations=False)
    parsed = parse_template(template)
    tokenize = PromptTokenizer(tokenizer, tiny.config(), parsed, chat, special, None)
    return tokenize([(text,)])


@pytest.mark.parametrize(
    ("case", "expected", "codes"),
    [
        ({}, BOS + OWN, ["appended_eos"]),
        ({"mode": "keep_eos"}, BOS + OWN + EOS, []),
        ({"mode": "keep_eos", "template": "{text}<eos>"}, BOS + OWN + EOS, []),
        ({"causal": False}, BOS + OWN + EOS, []),
        ({"causal": False, "template": "<bos>{text}<eos>"}, BOS + OWN + EOS, []),
        ({"around": "<bos> $A", "template": "<bos><bos>{text}"}, BOS + OWN, []),
        ({"around": "<bos> $A", "template": "{text}<eos>"}, BOS + OWN + EOS, []),
        ({"around": "$A"}, OWN, []),
        ({"around": "$A", "template": "<bos>{text}"}, BOS + OWN, []),
        ({"chat": "TURN"}, BOS + OWN, []),
        ({"chat": "<bos>TURN"}, BOS + OWN, []),
        ({"chat": "TURN", "around": "$A"}, OWN, []),
        ({"chat": "TURN", "mode": "unchanged"}, OWN, []),
        ({"template": "<bos>{text}", "mode": "unchanged"}, BOS + BOS + OWN + EOS, []),
        ({"around": "<bos> $A", "text": f"<bos>{TEXT}"}, BOS + OWN, ["special_token_in_text"]),
    ],
)
def test_a_prompt_has_the_special_tokens_that_its_model_expects(case, expected, codes):
    found = prompts(**case)
    assert (found.ids, [each.code for each in found.notices]) == ([expected], codes)


@pytest.mark.parametrize(
    ("end", "codes"), [("<think>\n", ["inside_think"]), ("<think>\n</think>\n", [])]
)
def test_a_prompt_that_ends_inside_a_thought_gets_a_warning(end, codes):
    assert [each.code for each in prompts(chat=f"TURN{end}").notices] == codes


def test_a_decoder_is_read_at_its_own_last_token(tmp_path):
    folder = tiny.save(tmp_path / "llm")
    tiny.tokenizer(BOTH).save_pretrained(folder)
    found = hidden_states([TEXT], llm=folder, progress=False)
    assert relative_error(found, tiny.states([TEXT])) < 1e-5


def test_a_checkpoint_of_format_1_goes_on_reading_at_the_eos(fit, command, tmp_path):
    folder = tiny.save(tmp_path / "llm")
    tiny.tokenizer(BOTH).save_pretrained(folder)
    run = fit("--data.limit", 60, "--data.special_tokens", "unchanged", llm=folder)
    path = next(run.glob("checkpoints/*"))
    checkpoint = torch.load(path)
    checkpoint["cd_lightning"]["format"] = 1
    del checkpoint["cd_lightning"]["settings"]["special_tokens"]
    torch.save(checkpoint, path)
    again = command("test", "--ckpt_path", run)
    assert (results(again)["auc"], faults(again)) == (results(run)["auc"], [])
    assert results(fit("--data.limit", 60, llm=folder))["auc"] != results(run)["auc"]
