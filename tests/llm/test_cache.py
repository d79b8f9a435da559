import os
import shutil
from dataclasses import replace

import pytest
import torch

from cd_lightning.base.errors import InputError
from cd_lightning.llm import cache as cache_module
from cd_lightning.llm import fingerprint
from cd_lightning.llm.cache import StateCache, StateSpec
from cd_lightning.llm.source import find_source
from tests import tiny

SPEC = StateSpec("weights", "float32", None, "mlp_input", "last", 2)
PROMPTS = [(1, 2), (1, 2, 0), (12,), (70_000, 3)]
STATES = torch.arange(4 * 2 * 3.0).reshape(4, 2, 3)


@pytest.fixture
def cache(tmp_path):
    cache = StateCache(tmp_path, SPEC)
    for part in (slice(2), slice(2, 4)):
        with cache.writing() as add:
            add(PROMPTS[part], STATES[part])
    return cache


def test_states_come_back_in_the_asked_order(cache):
    order = [3, 0, 2, 0]
    assert torch.equal(cache.read([PROMPTS[i] for i in order]), STATES[order].transpose(0, 1))
    assert cache.missing([(1,), *PROMPTS, (1,)]) == [(1,)]
    with pytest.raises(InputError, match="are not in"):
        cache.read([PROMPTS[0], (1,)])


@pytest.mark.parametrize(
    "change",
    [
        {"weights": "other"},
        {"dtype": "bfloat16"},
        {"quantization": "nf4"},
        {"site": "residual"},
        {"pooling": "mean"},
        {"layers": 1},
    ],
)
def test_whatever_changes_a_state_misses_the_cache(change, cache, tmp_path):
    assert StateCache(tmp_path, replace(SPEC, **change)).missing(PROMPTS) == PROMPTS


def test_format_1_has_not_moved(cache, tmp_path):
    """If this fails, users' caches are orphaned: raise FORMAT, and keep reading this one."""
    assert cache.folder == tmp_path / "states/v1/b8b7f0cf9a64992183b910b6850e5a12"
    assert cache_module._key((70_000, 3)).hex() == "38c45e2a8786afe26a7ac642f7b88b65"


@pytest.mark.parametrize("limit", ["SHARD_SECONDS", "SHARD_BYTES"])
def test_shards_are_written_as_the_work_goes(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, limit, 0)
    cache = StateCache(tmp_path, SPEC)
    with cache.writing() as add:
        add(PROMPTS[:1], STATES[:1])
        assert cache.missing(PROMPTS) == PROMPTS[1:]


def test_damage_to_any_byte_of_a_shard_is_found(cache):
    shard = next(cache.folder.glob("*.safetensors"))
    sound = shard.read_bytes()
    flipped = (sound[:i] + bytes([sound[i] ^ 1]) + sound[i + 1 :] for i in range(len(sound)))
    for content in (*flipped, *(sound[:i] for i in range(len(sound)))):
        shard.write_bytes(content)
        assert cache.missing(PROMPTS) in (PROMPTS[:2], PROMPTS[2:])
        assert not shard.exists()


class TestFingerprint:
    @pytest.fixture
    def name(self, tmp_path):
        return lambda folder: fingerprint.weights_fingerprint(
            find_source(str(folder)), tmp_path / "hashes"
        )

    def test_a_copy_elsewhere_is_the_same_model(self, name, llama, tmp_path):
        assert name(shutil.copytree(llama, tmp_path / "copy")) == name(llama)

    def test_another_config_is_another_model(self, name, llama, tmp_path):
        assert name(tiny.save(tmp_path / "a", rms_norm_eps=0.1)) != name(llama)
        assert name(tiny.save(tmp_path / "b", use_cache=False)) == name(llama)

    def test_new_weights_with_the_old_size_and_date_are_noticed(self, name, tmp_path):
        folder = tiny.save(tmp_path / "llm")
        weights = tmp_path / "llm/model.safetensors"
        before, status = name(folder), weights.stat()
        tiny.save(folder, seed=1)
        os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
        assert weights.stat().st_size == status.st_size
        assert name(folder) != before

    def test_every_shard_of_the_weights_counts(self, name, tmp_path):
        model = tiny.model()
        model.save_pretrained(tmp_path / "a", max_shard_size="20KB")
        model.model.layers[2].self_attn.v_proj.weight.data[0, 0] += 1
        model.save_pretrained(tmp_path / "b", max_shard_size="20KB")
        assert name(tmp_path / "a") != name(tmp_path / "b")

    def test_a_warm_run_does_not_hash_the_weights_again(self, name, llama, monkeypatch):
        cold = name(llama)
        monkeypatch.delattr(fingerprint, "file_sha256")
        assert name(llama) == cold
