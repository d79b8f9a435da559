"""Batched generation against greedy decoding by plain passes."""

import re

import pytest
import torch

from benchmarks import shrinking
from cd_lightning.llm.generation.endings import Ending
from cd_lightning.llm.generation.generator import Generator
from cd_lightning.llm.generation.greedy import PAD, GreedyDecoder
from cd_lightning.llm.layout import LoadedLlm
from tests import tiny
from tests.plain_generation import TEMPLATE, cities, greedy

END_TOKENS = range(0, tiny.VOCABULARY, 4)  # So many that responses end at all lengths.
MOST = 6
HYBRIDS = ["lfm2", "qwen3_next", "granitemoehybrid", "falcon_h1"]


def prompts(count=8):
    texts = [TEMPLATE.format(question=city) for city in cities(count)]
    return [tuple(ids) for ids in tiny.tokenizer()(texts)["input_ids"]]


def generator(model, memory=1e9):
    ending = Ending(tiny.tokenizer(), END_TOKENS, stops=())
    return Generator(LoadedLlm(model), ending, MOST, memory)


def assert_plain(model, batches):
    found = {prompt: each for batch in batches for prompt, each in batch.items()}
    assert found.keys() == set(prompts())
    for prompt, generated in found.items():
        tokens, log_probs = greedy(model, prompt, MOST, END_TOKENS)
        assert generated.tokens == tokens
        assert generated.log_probs == pytest.approx(log_probs, abs=1e-3)
    assert len({len(each.tokens) for each in found.values()}) > 1


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mixtral", "bloom", "lfm2", "mamba"])
def test_batches_give_the_responses_of_one_prompt_at_a_time(family):
    model = tiny.model(family, tie_word_embeddings=False)  # Tied, some only repeat one token.
    made = generator(model)
    batches = list(made.batches(prompts()))
    assert_plain(model, batches)
    assert (len(batches), made.notices) == (1, [])


def test_the_model_s_own_generation_config_is_neither_followed_nor_changed():
    model = tiny.model()
    own = model.generation_config
    own.update(do_sample=True, temperature=5.0, repetition_penalty=9.0, no_repeat_ngram_size=1)
    own.update(min_new_tokens=MOST, suppress_tokens=list(range(300)), num_beams=2)
    assert_plain(model, generator(model).batches(prompts()))
    assert_plain(model, generator(model, memory=1).batches(prompts()))
    assert model.generation_config is own
    assert own.do_sample


@pytest.mark.parametrize("kind", ["lora", "prompt tuning"])
def test_an_adapter_takes_part_in_the_responses(kind):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    if kind == "lora":
        config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    inner = tiny.model()
    model = peft.get_peft_model(inner, config).eval()
    ending = Ending(tiny.tokenizer(), END_TOKENS, stops=())
    made = Generator(LoadedLlm(inner, model), ending, MOST, 1e9)
    assert_plain(model, made.batches(prompts()))


def test_a_common_beginning_and_finished_rows_are_not_computed_again():
    model = tiny.model()
    counts = []
    model.get_input_embeddings().register_forward_hook(lambda _, x, __: counts.append(x[0].numel()))
    ending = Ending(tiny.tokenizer(), END_TOKENS, stops=())
    decoder = GreedyDecoder(LoadedLlm(model), ending, MOST)
    with torch.no_grad():
        decoder.padded(prompts())
        usual = sum(counts)
        counts.clear()
        decoder.shrinking(prompts())
    assert sum(counts) < 0.75 * usual
    assert counts[-1] < len(prompts())


def test_a_model_that_misreads_padding_answers_one_prompt_at_a_time():
    model = tiny.model()

    def forget_the_mask(_, args, kwargs):
        return args, kwargs | {"attention_mask": None}

    model.model.register_forward_pre_hook(forget_the_mask, with_kwargs=True)
    made = generator(model)
    assert_plain(model, made.batches(prompts()))
    assert [each.code for each in made.notices] == ["slow_path"]


@pytest.mark.parametrize("key_heads", [1, 4])
def test_a_batch_of_long_responses_fills_most_of_the_budget_with_its_true_cache(key_heads):
    model = tiny.model(num_key_value_heads=key_heads, num_hidden_layers=32, head_dim=8)
    new_tokens = 200
    row_bytes = 32 * 2 * key_heads * 8 * 4 * (3 + new_tokens)  # Keys and values, in float32.
    ends_at_once = Ending(tiny.tokenizer(), range(tiny.VOCABULARY), stops=())
    made = Generator(LoadedLlm(model), ends_at_once, new_tokens, 20 * row_bytes)
    first = next(made.batches([(5, 6, last) for last in range(240)]))
    assert 14 <= len(first) <= 20


def test_the_state_of_recurrent_layers_counts_against_the_budget():
    model = tiny.model("mamba", state_size=512)
    row_bytes = 3 * model.config.intermediate_size * 512 * 4
    first = next(generator(model, 4 * row_bytes).batches([(5, 6, last) for last in range(12)]))
    assert 2 <= len(first) <= 4


def test_batches_shrink_to_the_budget_and_after_running_out_of_memory():
    model = tiny.model()
    assert 1 < max(map(len, generator(model, memory=300_000).batches(prompts()))) < 8

    def has_little_memory(_, args):
        if len(args[0]) > 2:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(has_little_memory)
    made = generator(model)
    assert_plain(model, made.batches(prompts()))
    assert made.notices == []


@pytest.mark.parametrize("family", HYBRIDS)
def test_no_pad_enters_the_state_of_a_hybrid_model(family, monkeypatch):
    """The check is turned off, so that no fallback hides a fault."""
    monkeypatch.setattr(Generator, "_excess", lambda *_: None)
    model = shrinking.tiny_model(family)
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    assert_plain(model, generator(model).batches(prompts()))


@pytest.mark.parametrize("family", [*HYBRIDS, "recurrent_gemma"])
def test_in_16_bits_a_hybrid_model_gets_no_pads_at_all(family):
    model = shrinking.tiny_model(family).bfloat16()
    asked = [tuple(range(start, start + length)) for start in (5, 6) for length in (9, 12, 33)]
    given = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: given.append(args[0]))
    assert sorted(map(len, generator(model).batches(asked))) == [2, 2, 2]
    assert all((ids[:, 0] != PAD).all() for ids in given if ids.shape[1] > 1)


@pytest.mark.parametrize("memory", [1, 1e9])
def test_no_pass_with_one_key_value_head_has_a_length_that_cuda_misreads(memory, monkeypatch):
    model = tiny.model("gemma3_text", num_key_value_heads=1, tie_word_embeddings=False)
    asked = [tuple(range(5, 5 + length)) for length in (28, 31, 32, 33, 65)]
    expected = {prompt: greedy(model, prompt, MOST, ())[0] for prompt in asked}
    lengths = set()
    attention = torch.nn.functional.scaled_dot_product_attention

    def watched(query, key, value, attn_mask=None, *more, **options):
        if attn_mask is not None and attn_mask.shape[-2] > 1:  # A mask of one row is read right.
            lengths.update(attn_mask.shape[-2:])
        return attention(query, key, value, attn_mask, *more, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    made = Generator(LoadedLlm(model), Ending(tiny.tokenizer(), (), ()), MOST, memory)
    found = {prompt: each.tokens for batch in made.batches(asked) for prompt, each in batch.items()}
    assert (found, made.notices) == (expected, [])
    assert lengths
    assert [length for length in lengths if length % 32 == 1] == []


class Pieces:
    """A tokenizer whose tokens are these texts. Those in angle brackets are special."""

    bos_token_id = pad_token_id = unk_token_id = None

    def __init__(self, pieces):
        self.pieces = pieces

    def decode(self, ids, skip_special_tokens=False, **_):
        text = "".join(self.pieces[each] for each in ids)
        return re.sub("<.*?>", "", text) if skip_special_tokens else text


@pytest.mark.parametrize(
    ("pieces", "stops", "text", "n_tokens", "is_cut_off"),
    [
        (["\n", " Par", "is", "\n", "Q"], ["\n"], "Paris", 3, False),
        ([" Paris", ".\n", "Q"], ["\n"], "Paris.", 2, False),
        ([" Paris", "\nQ", ":"], ["\n"], "Paris", 1, False),
        ([" Paris", "<end>", "Q"], ["\n"], "Paris", 1, False),
        (["Well", "\n", "Paris", "<end>"], [], "Well\nParis", 3, False),
        ([" It", " is"], ["\n"], "It is", 2, True),
        (["<end>", "Q"], ["\n"], "", 0, False),
        ([" 4", "\n", "5", "\n", "\n", "6"], ["\n\n"], "4\n5", 3, False),
        ([" 4", "\n", "Q", ":", " 6"], ["\n\n", "\nQ:"], "4", 1, False),
        (["\n", "Q", ":", " 6"], ["\nQ:"], "", 0, False),
        ([" 4", ". Next", " one"], ["Next one"], "4.", 2, False),
    ],
)
def test_a_response_ends_at_an_end_token_or_at_a_stop(pieces, stops, text, n_tokens, is_cut_off):
    ends = [at for at, piece in enumerate(pieces) if piece == "<end>"]
    ending = Ending(Pieces(pieces), ends, stops)
    response = ending.response((), range(len(pieces)), [-1, -3, -5, -7, -9, -11][: len(pieces)])
    assert (response.text, len(response.ids), response.is_cut_off) == (text, n_tokens, is_cut_off)
    assert response.confidence == -max(1, n_tokens)


@pytest.mark.parametrize(
    ("prompt", "pieces", "answer"),
    [
        ("Q", ["<|channel>", "thought Rome", "<channel|>", "Oslo"], "Oslo"),
        ("Q", ["<ponder>", "Rome", "<reply>", "Oslo", "<done>"], "Oslo"),
        ("<think>", ["Rome", "</think>", "Oslo"], "Oslo"),
        ("<think>", ["Rome"], ""),
        ("<think></think>", ["Rome"], "Rome"),
    ],
)
def test_reasoning_is_told_by_special_tokens_which_the_text_keeps(prompt, pieces, answer):
    ending = Ending(Pieces([*pieces, prompt]), (), ())
    response = ending.response((len(pieces),), range(len(pieces)), [-1] * len(pieces))
    assert (response.text, response.answer) == ("".join(pieces), answer)
