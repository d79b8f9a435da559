import os
import shutil

import pytest

from cd_lightning.llm import saved
from cd_lightning.llm.weights.loading import load_config
from cd_lightning.llm.weights.source import find_source
from tests import tiny


@pytest.fixture
def name(tmp_path):
    def named(folder):
        source = find_source(str(folder))
        return saved.weights_fingerprint(source, load_config(source), tmp_path / "cache")

    return named


def test_a_copy_elsewhere_is_the_same_model(name, llama, tmp_path):
    assert name(shutil.copytree(llama, tmp_path / "copy")) == name(llama)


def test_another_config_is_another_model(name, llama, tmp_path):
    assert name(tiny.save(tmp_path / "a", rms_norm_eps=0.1)) != name(llama)
    assert name(tiny.save(tmp_path / "b", use_cache=False)) == name(llama)


def test_new_weights_with_the_old_size_and_date_are_noticed(name, tmp_path):
    folder = tiny.save(tmp_path / "llm")
    weights = tmp_path / "llm/model.safetensors"
    before = name(folder)
    status = weights.stat()
    tiny.save(folder, seed=1)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert weights.stat().st_size == status.st_size
    assert name(folder) != before


def test_every_shard_of_the_weights_counts(name, tmp_path):
    model = tiny.model()
    model.save_pretrained(tmp_path / "a", max_shard_size="20KB")
    model.model.layers[2].self_attn.v_proj.weight.data[0, 0] += 1
    model.save_pretrained(tmp_path / "b", max_shard_size="20KB")
    assert name(tmp_path / "a") != name(tmp_path / "b")


def test_a_warm_run_does_not_hash_the_weights_again(name, llama, monkeypatch):
    cold = name(llama)
    monkeypatch.setattr(saved, "file_sha256", lambda _: "hashed again")
    assert name(llama) == cold
