import os
import random
import threading

import pytest
import safetensors.torch
import torch
from filelock import FileLock

from cd_lightning.config.errors import InputError
from cd_lightning.config.settings import RecordedSettings
from cd_lightning.store import inventory, keyed_store, shards
from cd_lightning.store.cache import StateCache, StateSpec
from cd_lightning.store.keys import key_digest


def spec_with(weights="weights", layers=2, **settings):
    usual = {"dtype": "float32", "site": "mlp_input", "pooling": "last"}
    return StateSpec(weights, layers, RecordedSettings(**usual | settings))


SPEC = spec_with()
PROMPTS = [(1, 2), (1, 2, 0), (12,), (70_000, 3)]
STATES = torch.arange(4 * 2 * 3.0).reshape(4, 2, 3)


def missing(root, prompts=PROMPTS, spec=SPEC):
    """As a new run finds it."""
    held = StateCache(root, spec).holds(prompts)
    return [prompt for prompt, found in zip(prompts, held, strict=True) if not found]


@pytest.fixture
def cache(tmp_path):
    cache = StateCache(tmp_path, SPEC)
    for part in (slice(2), slice(2, 4)):
        with cache.writing() as add:
            add(PROMPTS[part], STATES[part])
    return cache


def test_states_come_back_in_the_asked_order(cache):
    order = [3, 0, 2, 0]
    assert torch.equal(cache.read([PROMPTS[i] for i in order])[:, :], STATES[order].transpose(0, 1))
    assert cache.holds([(1,), *PROMPTS]) == [False, True, True, True, True]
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
    assert missing(tmp_path, spec=spec_with(**change)) == PROMPTS


def test_format_1_has_not_moved(cache, tmp_path):
    """If this fails, users' caches are orphaned: raise FORMAT, and keep reading this one."""
    assert cache.folder == tmp_path / "states/v1/b8b7f0cf9a64992183b910b6850e5a12"
    assert key_digest((70_000, 3))[:16].hex() == "38c45e2a8786afe26a7ac642f7b88b65"


@pytest.mark.parametrize("limit", ["SHARD_SECONDS", "SHARD_BYTES"])
def test_shards_are_written_as_the_work_goes(limit, tmp_path, monkeypatch):
    monkeypatch.setattr(keyed_store, limit, 0)
    cache = StateCache(tmp_path, SPEC)
    with cache.writing() as add:
        add(PROMPTS[:1], STATES[:1])
        assert missing(cache.root) == PROMPTS[1:]


def test_damage_to_any_byte_of_a_shard_is_found(cache):
    shard = next(cache.folder.glob("*.safetensors"))
    sound = shard.read_bytes()
    flipped = (sound[:i] + bytes([sound[i] ^ 1]) + sound[i + 1 :] for i in range(len(sound)))
    for content in (*flipped, *(sound[:i] for i in range(len(sound)))):
        shard.write_bytes(content)
        assert missing(cache.root) in (PROMPTS[:2], PROMPTS[2:])
        assert not shard.exists()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_any_slice_of_stored_states_equals_the_tensors(dtype, tmp_path):
    rng = random.Random(0)
    prompts = [(number,) for number in range(40)]
    states = torch.randn(40, 5, 3).to(getattr(torch, dtype))
    cache = StateCache(tmp_path, spec_with(dtype=dtype, layers=5))
    with cache.writing(buffer_bytes=7 * states[0].nbytes) as add:
        add(prompts, states)
    assert len(list(cache.folder.glob("*.safetensors"))) == 6
    for order in (range(40), rng.choices(range(40), k=60), []):
        stored = cache.read([prompts[row] for row in order])
        expected = states[list(order)].transpose(0, 1)
        assert stored.shape == expected.shape
        for _ in range(100):
            layers = slice(*sorted(rng.sample(range(6), 2)))
            rows = slice(*sorted(rng.choices(range(61), k=2)))
            assert torch.equal(stored[layers, rows], expected[layers, rows])


@pytest.mark.parametrize("spoil", [os.unlink, lambda path: os.truncate(path, 150)])
def test_a_shard_that_goes_during_a_run_is_an_error_and_not_garbage(spoil, cache):
    stored = cache.read(PROMPTS)
    spoil(next(cache.folder.glob("*.safetensors")))
    with pytest.raises(InputError, match="removed or damaged during the run"):
        stored[:, :]


def test_a_run_checks_each_shard_once(cache, monkeypatch):
    checked = []
    monkeypatch.setattr(shards.Shard, "verify", lambda shard: checked.append(shard.path))
    fresh = StateCache(cache.root, SPEC)
    fresh.holds([*PROMPTS, (9,)])
    fresh.holds([*PROMPTS, (9,), (8,)])
    fresh.read(PROMPTS)[:, :]
    assert sorted(checked) == sorted(cache.folder.glob("*.safetensors"))


def test_writers_that_work_at_once_store_each_state_once(tmp_path):
    prompts = [(number,) for number in range(200)]
    states = torch.randn(200, 2, 3)
    together = threading.Barrier(3)

    def write(rows_per_shard):
        cache = StateCache(tmp_path, SPEC)
        cache.holds(prompts)
        together.wait()
        with cache.writing(rows_per_shard * states[0].nbytes) as add:
            add(prompts, states)

    writers = [threading.Thread(target=write, args=(size,)) for size in (7, 11, 13)]
    for action in ("start", "join"):
        for writer in writers:
            getattr(writer, action)()
    cache = StateCache(tmp_path, SPEC)
    assert torch.equal(cache.read(prompts)[:, :], states.transpose(0, 1))
    files = cache.folder.glob("*.safetensors")
    assert sum(len(safetensors.torch.load_file(file)["keys"]) for file in files) == 200


def test_a_lock_that_is_never_released_does_not_stop_a_run(cache, monkeypatch):
    monkeypatch.setattr(keyed_store, "LOCK_SECONDS", 0.01)
    with FileLock(cache.folder / ".lock"), cache.writing() as add:
        add([(9,)], STATES[:1])
    assert missing(cache.root, [(9,)]) == []


def test_a_killed_runs_half_written_shard_is_cleared_away_but_not_a_live_ones(cache):
    old, young = cache.folder / ".old.partial", cache.folder / ".young.partial"
    old.touch()
    young.touch()
    os.utime(old, (0, 0))
    inventory.note_use(cache.folder, "llm")
    assert (old.exists(), young.exists()) == (False, True)
