"""Every feature gives what it does on a CPU, when the model, its layers or its caches are on other devices."""

import contextlib

import pytest
import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module

import anchor_hooks as ah
from devices import PretendDevices
from helpers import build, close, direction, logits_of, needs_a_gpu, random_tokens, refused, using_threads

TOKENS, OTHERS = random_tokens(8, 6), random_tokens(8, 6, seed=1)
MASK = torch.arange(6) < torch.tensor([6, 6, 5, 4, 6, 6, 3, 6])[:, None]
LABELS, ANSWERS = torch.arange(8) % 2 == 0, random_tokens(8, 2, seed=2)
SUBSPACE = direction()
EDIT = ah.Project(SUBSPACE).at(positions=[1, -1]) >> ah.Steer(direction(1), 0.2).at(3, -1).when(SUBSPACE, above=-0.1)
GRID = [None, EDIT, *(ah.Clamp(SUBSPACE, 0.3).at(2, position) for position in range(3))]


@contextlib.contextmanager
def pretend():
    with PretendDevices(), using_threads(1):  # other threads wouldn't pretend
        yield "cpu:1", "cpu:2"


@pytest.fixture(params=["pretend", pytest.param("cuda", marks=needs_a_gpu)])
def two_devices(request):
    """A context that gives their names."""
    return pretend if request.param == "pretend" else lambda: contextlib.nullcontext(("cuda", "cpu"))


def spread(model, first, second):
    """As `device_map="auto"` leaves a Llama on two devices."""
    model.to(first).lm_head.weight = torch.nn.Parameter(model.lm_head.weight.detach().clone())
    for part in (*model.model.layers[1:], model.model.norm, model.lm_head):
        add_hook_to_module(part.to(second), AlignDevicesHook(second))
    return add_hook_to_module(model, AlignDevicesHook(first, io_same_device=True))


def analyses(model, move_caches_to=None):
    cache, clean = (ah.cache_stream(model, TOKENS, edit, attention_mask=MASK) for edit in (EDIT, None))
    if move_caches_to:
        cache, clean = cache.to(move_caches_to), clean.to(move_caches_to)
    patched = ah.cache_stream(model, OTHERS, ah.Patch(cache).at(2, -1))
    return [
        ah.alignment(cache, SUBSPACE),
        ah.writes(cache),
        ah.writes(patched),
        ah.displacement(cache, clean, slice=None),
        ah.amplification(cache, clean, -1),
        ah.response(cache, ANSWERS[:, 0], -1),
        ah.accuracy(cache, ANSWERS, -1),
        ah.damage(cache, clean, ANSWERS, -1),
        ah.write_bound(clean, EDIT),
        ah.check_contract(cache, EDIT),
        ah.probe_map(clean, torch.arange(8.0), penalty=1.0).r2,
    ]


def analyses_on_the_host(model):
    return analyses(model, "cpu")


def sweeps(model):
    metrics = {
        "kl": ah.metrics.kl(),
        "last_kl": ah.metrics.kl(-1),
        "loss": ah.metrics.loss(),
        "response": ah.metrics.response(ANSWERS, -1),
        "displacement": ah.metrics.displacement(position=-1),
        "touched": ah.metrics.touched(1e-3),
        "contract": ah.metrics.contract(),
    }
    return list(ah.sweep(model, TOKENS, GRID, metrics, attention_mask=MASK).values())


def stand_ins(model):
    """Another model as an edit. An nGPT's is left on the host."""
    other = ah.ablate(model, SUBSPACE)
    other = other.to("cpu") if isinstance(other, ah.NGPT) else other
    metrics = {"kl": ah.metrics.kl(), "damage": ah.metrics.damage(5, -1), "moved": ah.metrics.displacement()}
    return list(ah.sweep(model, TOKENS, [other], metrics).values())


def fits(model):
    fitted = ah.fit(model, TOKENS, LABELS, attention_mask=MASK).diff_in_means()
    heads = ah.fit_contrast(model, TOKENS, OTHERS, point="z").diff_in_means()
    _, cache = ah.run_with_cache(model, TOKENS, ah.Project(fitted) >> ah.Project(heads), attention_mask=MASK)
    return [ah.writes(cache), ah.writes(cache, point="z")]


def losses(model):
    with EDIT.applied(model), ah.record(model) as recording:
        logits_of(model, TOKENS.to(ah.adapt(model).W_E.device))
    return [ah.Anchor(SUBSPACE, 0.1)(recording, MASK, TOKENS % 2), ah.AntiSubspace(SUBSPACE)(recording)]


def questions(model):
    metric = ah.metrics.logit_diff(5, 6, -1)
    return [
        ah.patch_map(model, OTHERS[:2], TOKENS[:2], metric),
        ah.patch_map(model, OTHERS[:2], TOKENS[:2], metric, point="z", method="gradient"),
        ah.generate(model, TOKENS[:2], GRID[:2], max_new_tokens=3).fluency,
        ah.generate(model, TOKENS[:2], GRID[:2], max_new_tokens=3, temperature=1.0, top_p=0.9).fluency,
        *ah.tune(model, GRID, TOKENS, metric, OTHERS, max_kl=1.0).results.values(),
    ]


@pytest.mark.parametrize("name", ["ngpt", "llama-plain", "gpt2", "spread"])
@pytest.mark.parametrize("feature", [analyses, analyses_on_the_host, sweeps, fits, losses, questions, stand_ins])
def test_a_feature_gives_what_it_does_on_a_cpu(two_devices, feature, name):
    model = build("llama-plain" if name == "spread" else name)
    expected = feature(model)
    with two_devices() as (first, second):
        found = feature(spread(model, first, second) if name == "spread" else model.to(first))
    for ours, theirs in zip(found, expected, strict=True):
        close(ours, theirs, 2e-4)


def test_the_pretend_devices_refuse_to_mix():
    with pretend() as (first, second):
        here, there = torch.ones(2, device=first), torch.ones(2).to(second)
        assert str((here[None] * 2).device) == first
        for mistake in (lambda: here + there, lambda: here + torch.ones(2), lambda: torch.ones(2)[here.long()]):
            with pytest.raises(RuntimeError, match="same device"):
                mistake()
        with pytest.raises(TypeError, match="numpy"):
            here.numpy()


@pytest.mark.parametrize("call", [lambda model, folder: ah.ablate(model, SUBSPACE), ah.export])
def test_weights_that_are_offloaded_to_disk_are_named(call, tmp_path):
    model = build("llama-plain")
    add_hook_to_module(model.model.layers[1], AlignDevicesHook("cpu", offload=True, place_submodules=True))
    with refused("offloaded"):
        call(model, tmp_path / "new")


@needs_a_gpu
def test_ablating_and_exporting_allow_for_tf32(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    model = build("llama-plain").cuda()
    ah.export(ablated := ah.ablate(model, SUBSPACE), tmp_path / "new")
    close(logits_of(type(model).from_pretrained(tmp_path / "new"), TOKENS), logits_of(ablated, TOKENS.cuda()), 0.02)
