import hashlib
import json
import pickle
import shutil

import fsspec
import pytest
import safetensors.torch
import torch

import anchor_hooks as ah
from anchor_adapters.io.container import Format
from helpers import random_tokens, refused, tiny_ngpt

TOKENS = random_tokens(2, 9)
OPTIONS = {"tie_embeddings": False, "learnable_alpha": True, "line_mask_token": 1, "residual_alpha_exp": 0.5}


@pytest.fixture
def eqx(ngpt, tmp_path):
    ngpt.save(tmp_path / "run.eqx")
    return tmp_path / "run.eqx"


def add_to_store(store, data, name="lam0-s0", experiment="ex-2.1.10", digest=None):
    digest = digest or hashlib.sha256(data).hexdigest()
    ref = store / f"refs/reports/m2/{experiment}/checkpoints/{name}.json"
    blob = store / f"cas/{hashlib.sha256(data).hexdigest()[:2]}/{hashlib.sha256(data).hexdigest()}"
    for path, contents in (
        (ref, json.dumps({"children": [{"name": "checkpoint.eqx", "sha256": digest}]}, indent=1).encode()),
        (blob, data),
    ):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents)
    return ref, blob


def with_model_keys(data, **keys):
    line, rest = data.split(b"\n", 1)
    header = json.loads(line)
    header["config"]["model"] |= keys
    return json.dumps(header).encode() + b"\n" + rest


@pytest.mark.parametrize("name", ["a.eqx", "a.safetensors"])
@pytest.mark.parametrize("options", [{}, OPTIONS])
def test_a_saved_model_loads_whole_whatever_it_is_renamed_to(tmp_path, name, options):
    model = tiny_ngpt(**options)
    model.provenance |= {"recipe": {"epochs": 3}, "metrics": None}
    model.save(tmp_path / name)
    loaded = ah.load((tmp_path / name).rename(tmp_path / "b [1]*.bin"))
    assert torch.equal(loaded(TOKENS), model(TOKENS))
    assert (loaded.architecture, loaded.provenance) == (model.architecture, model.provenance)
    assert loaded.tokenizer.vocabulary == model.tokenizer.vocabulary


def test_a_folder_a_home_path_and_a_url_all_load(ngpt, eqx, monkeypatch):
    monkeypatch.setenv("HOME", str(eqx.parent))
    ah.Project(ah.Subspace.axis(0, 32)).save("~/edit.safetensors")
    fsspec.filesystem("memory").pipe("/runs/run.eqx", eqx.read_bytes())
    for source in (eqx.parent, "~/run.eqx", "memory://runs"):
        assert torch.equal(ah.load(source)(TOKENS), ngpt(TOKENS))


def test_a_folder_of_several_runs_needs_a_choice(tmp_path):
    for seed in range(2):
        tiny_ngpt(seed).save(tmp_path / f"mine-s{seed}.safetensors")
    assert ah.load(tmp_path, seed=1).provenance["seed"] == 1
    with refused("2 checkpoints.*mine-s0, mine-s1"):
        ah.load(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-5], "truncated"),
        (lambda data: data[:200], "truncated"),
        (lambda data: data + b"\0" * 7, "7 trailing bytes"),
        (lambda data: b"", "empty"),
        (lambda data: data.replace(b", ", b",\n", 1), "first line must be the whole JSON header"),
        (lambda data: with_model_keys(data, n_ff=41), r"mlp.up has shape \(40, 32\)"),
        (lambda data: with_model_keys(data, n_embd=10**12), "n_embd must be"),
        (lambda data: with_model_keys(data, n_embd=10**6, n_ff=10**6), "the limit is"),
        (lambda data: with_model_keys(data, n_layer="3"), "n_layer must be"),
        (lambda data: with_model_keys(data, tie_embeddings="false"), "true or false"),
        (lambda data: with_model_keys(data, sliding_window=4), "unknown key 'sliding_window'"),
        (lambda data: data[:-4] + b"\x00\x00\xc0\x7f", "s_z holds NaN"),
        (lambda data: data.replace(b"<f4", b"|O8", 1), "float32"),
        (lambda data: pickle.dumps({"a": 1}), "pickle"),
        (lambda data: b"PK\x03\x04" + data, "pickle"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (lambda data: b'{"a":' * 100_000 + b"\n", "malformed"),
        (lambda data: safetensors.torch.save({"w": torch.ones(1)}), "not an anchor_hooks model"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(eqx, damage, message):
    eqx.write_bytes(damage(eqx.read_bytes()))
    with refused(f"run.eqx.*{message}"):
        ah.load(eqx)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "padded"),
        (lambda data: data[:-2] + b"\1\1", "hash"),
        (lambda data: Format("model", 2).pack({}, {}), "version is 2.*Upgrade"),
    ],
)
def test_a_bad_file_of_our_own_is_refused(ngpt, tmp_path, damage, message):
    ngpt.save(path := tmp_path / "run.safetensors")
    path.write_bytes(damage(path.read_bytes()))
    with refused(message):
        ah.load(path)


def test_a_file_past_the_size_limit_is_not_read(eqx):
    with eqx.open("ab") as file:
        file.truncate(2**31 + 1)
    with refused("the limit is"):
        ah.load(eqx)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("either-t10", {}, "Did you mean 'either-t100'"),
        ("lam0", {"seed": 3}, "seed=3.*lam0-s0, lam0-s1, lam0-s2"),
        ("lam0", {"condition": "lam0.1"}, "no checkpoints with condition"),
        ("lam0-s1", {"seed": 0}, "no checkpoints with seed"),
        ("lam0", {"seed": "0"}, "seed must be"),
        ("no/such.eqx", {}, "no such file"),
        (None, {}, "Expected a path"),
    ],
)
def test_a_source_that_does_not_exist_is_named(source, options, message):
    with refused(message):
        ah.load(source, **options)


def test_a_store_gives_the_run_under_the_published_experiment(eqx, tmp_path):
    store, other = tmp_path / "store", tmp_path / "other.eqx"
    tiny_ngpt(seed=5).save(other)
    ref, _ = add_to_store(store, eqx.read_bytes())
    add_to_store(store, other.read_bytes(), experiment="ex-2.1.6")
    assert ah.load(store, condition="lam0", seed=0).provenance["seed"] == ah.load(ref).provenance["seed"] == 0
    assert ah.load(store, experiment="ex-2.1.6").provenance["seed"] == 5


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n\r\n"),
        lambda text: text.decode().encode("utf-16"),
    ],
)
def test_a_ref_saved_by_another_editor_still_loads(ngpt, eqx, tmp_path, resave):
    ref, _ = add_to_store(tmp_path / "store", eqx.read_bytes())
    ref.write_bytes(resave(ref.read_bytes()))
    assert torch.equal(ah.load(tmp_path / "store").W_E, ngpt.W_E)


def test_a_store_checks_hashes_and_stays_inside_itself(eqx, tmp_path):
    store = tmp_path / "store"
    _, blob = add_to_store(store, eqx.read_bytes())
    blob.write_bytes(blob.read_bytes()[:-1] + b"\1")
    with refused("doesn't match its sha256"):
        ah.load(store)
    blob.unlink()
    blob.symlink_to(eqx)
    with refused("leads outside the store"):
        ah.load(store)
    shutil.rmtree(store)
    add_to_store(store, eqx.read_bytes(), digest="../../run.eqx")
    with refused("64-digit sha256"):
        ah.load(store)


def test_all_the_runs_are_bundled_at_full_length():
    seeds = {}
    for run in ah.find_runs():
        provenance = run.checkpoint().provenance
        assert provenance["recipe"] == ah.Recipe.published(run.condition).describe()
        assert (provenance["seed"], len(provenance["history"]["task_loss"])) == (run.seed, 100)
        seeds.setdefault(run.condition, []).append(run.seed)
    assert seeds.pop("fallback") == list(range(5))
    assert seeds == {"either-t100": list(range(9))} | {name: [0, 1, 2] for name in ("lam0", "lam0.1", "end90-hold30")}
