import hashlib
import os
import shutil
import threading
import time

import pytest

from cd_lightning import InputError
from cd_lightning.llm import saved
from cd_lightning.llm.weights.loading import load_config
from cd_lightning.llm.weights.source import find_source
from tests import tiny
from tests.extracting import PROMPTS
from tests.oracles import plain_states, relative_error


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


def as_the_hub_caches_it(folder):
    """Moves the weights to a file that their SHA-256 names, and links to that."""
    link = folder / "model.safetensors"
    blob = folder.parent / "blobs" / hashlib.sha256(link.read_bytes()).hexdigest()
    blob.parent.mkdir()
    link.rename(blob)
    link.symlink_to(f"../blobs/{blob.name}")
    return link


def test_weights_from_the_hub_have_the_same_fingerprint_and_are_not_read(
    name, llama, tmp_path, monkeypatch
):
    expected = name(llama)
    link = as_the_hub_caches_it(shutil.copytree(llama, tmp_path / "snapshot"))
    monkeypatch.setattr(saved, "file_sha256", lambda _: "read")
    assert name(link.parent) == expected


@pytest.mark.parametrize("trick", ["none", "the old date", "a new link"])
def test_weights_that_were_saved_over_the_hubs_are_noticed(name, llama, tmp_path, trick):
    link = as_the_hub_caches_it(shutil.copytree(llama, tmp_path / "snapshot"))
    other = tiny.save(tmp_path / "other", seed=1)
    expected = name(other)
    status = link.stat()
    time.sleep(0.02)  # File times are coarse.
    link.write_bytes((tmp_path / "other/model.safetensors").read_bytes())
    if trick == "the old date":
        os.utime(link, ns=(status.st_atime_ns, status.st_mtime_ns))
    if trick == "a new link":  # As a later revision makes, on another day.
        os.utime(link, (status.st_atime, status.st_mtime - 86400))
        blob = link.readlink()
        link.unlink()
        link.symlink_to(blob)
    assert name(link.parent) == expected


@pytest.fixture
def hash_until_loaded(on_load, monkeypatch):
    """Makes hashing last until the weights are loaded. Then it calls a function of the test's."""

    def install(after_loading):
        is_loaded = threading.Event()
        sha256 = saved.file_sha256

        def slow(path):
            assert is_loaded.wait(timeout=30)
            return sha256(path)

        on_load(lambda tower: (after_loading(tower), is_loaded.set()))
        monkeypatch.setattr(saved, "QUICK_HASH_SECONDS", 0.01)
        monkeypatch.setattr(saved, "file_sha256", slow)

    return install


@pytest.mark.parametrize("device_map", [None, {"": "disk"}])
def test_new_weights_are_loaded_while_they_are_hashed_and_only_once(
    extract, llama, hash_until_loaded, device_map
):
    loads = []
    hash_until_loaded(loads.append)
    with saved.reusing_llms():
        found = extract(llama, device_map=device_map)
    assert len(loads) == 1
    assert relative_error(found.states, plain_states(tiny.model(), PROMPTS)) < 1e-4


def test_weights_that_change_between_loading_and_hashing_are_refused(
    extract, tmp_path, hash_until_loaded
):
    folder = tiny.save(tmp_path / "llm")
    hash_until_loaded(lambda _: tiny.save(folder, seed=1))
    with pytest.raises(InputError, match="changed while the run started"):
        extract(folder)
