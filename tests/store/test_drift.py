import pytest

from cd_lightning import InputError
from tests.extracting import PROMPTS


def as_in_another_version(llm):
    for layer in llm.layers:
        layer.self_attn.scaling *= 1.1


@pytest.mark.parametrize("later", [PROMPTS, PROMPTS[10:]], ids=["shared rows", "other rows"])
def test_states_of_another_version_are_not_added_to_a_cache(later, llama, extract, on_load):
    first = extract(llama, PROMPTS[:10]).states
    on_load(as_in_another_version)
    with pytest.raises(InputError, match=r"other states than those in its cache.* cache remove"):
        extract(llama, later)
    again = extract(llama, PROMPTS[:10])
    assert (again.done.computed, again.states.equal(first)) == (0, True)


def test_a_cache_of_format_1_is_checked_by_its_rows(llama, extract, on_load, tmp_path):
    extract(llama, PROMPTS[:10])
    next(tmp_path.glob("cache/**/reference")).unlink()
    on_load(as_in_another_version)
    with pytest.raises(InputError, match="other states"):
        extract(llama)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_rounding_is_no_drift(dtype, llama, extract):
    extract(llama, PROMPTS[:10], dtype=dtype)
    assert extract(llama, dtype=dtype).done.computed == len(PROMPTS) - 10
