"""Time every public feature, through Python and the command line.

    python examples/benchmarks/features.py [--baseline plain_baseline.py] [--only WORD]

Each case runs in a process of its own, so its first call is cold and its peak memory is its own. Prints Markdown.
"""

import argparse
import json
import multiprocessing
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch

import anchor_hooks as ah
from anchor_hooks.studies.arms import anchored_arms
from anchor_hooks.training.stepper import Stepper

SIZES = ["one line", "probe set", "10 × probe set", "2 × wide and deep", "random lines"]
FORK = multiprocessing.get_context("fork")
SCRATCH = tempfile.TemporaryDirectory()
FILE = Path(SCRATCH.name) / "file"
COMMAND = Path(sys.executable).with_name("anchor-hooks")


class Case:
    """Each method prepares one feature, and returns the call to time."""

    def __init__(self, size):
        probe = ah.colors.probe_lines()
        self.model = ah.load("either-t100")
        self.lines = {"one line": probe[:1], "10 × probe set": probe[np.tile(np.arange(len(probe)), 10)]}.get(
            size, probe
        )
        self.tokens = self.lines.tokens.clone()
        if size == "2 × wide and deep":
            architecture = ah.Architecture(n_embd=128, n_head=16, n_ff=512, n_layer=8)
            self.model = ah.NGPT.untrained(architecture, ah.colors.VOCABULARY)
        if size == "random lines":  # next to no prefix is shared
            self.tokens = torch.randint(4, 220, self.tokens.shape, generator=torch.Generator().manual_seed(0))
        self.red = ah.Subspace.axis(0, self.model.cfg.d_model)
        self.edit = ah.Project(self.red)

    def _ten_passes(self, **metrics):
        metrics["response"] = ah.metrics.response(self.tokens[:, 4])
        return partial(ah.sweep, self.model, self.tokens, {"clean": None} | anchored_arms(self.red), metrics)

    def _caches(self):
        return [ah.cache_stream(self.model, self.tokens, edit) for edit in (self.edit, None)]

    def sweep_of_ten_with_writes(self):
        return self._ten_passes(write=ah.metrics.writes(), displacement=ah.metrics.displacement(slice=None))

    def sweep_of_ten_responses(self):
        return self._ten_passes()

    def probe_map_with_forward(self):
        if len(self.lines) > 1:
            return lambda: ah.probe_map(ah.cache_stream(self.model, self.tokens), self.lines.rgb)

    def forward(self):
        return partial(self.model, self.tokens)

    def forward_with_four_operators(self):
        edit = self.edit >> ah.Lobe(self.red, 0.5) >> ah.Repel(self.red, 0.5, 0.2) >> ah.Steer(self.red, 0.1)
        return edit.applied(self.model)(partial(self.model, self.tokens))

    def forward_with_patch(self):
        return ah.Patch(self._caches()[0]).at(2).applied(self.model)(partial(self.model, self.tokens))

    def generate_two_tokens_edited(self):
        return self.edit.applied(self.model)(partial(self.model.generate, self.tokens[:, :4], 2, do_sample=False))

    def run_with_cache_of_slices(self):
        names = ["blocks.0.hook_resid_pre", *(name for name in self.model.hook_dict if name.endswith("resid_post"))]
        return partial(ah.run_with_cache, self.model, self.tokens, self.edit, names_filter=names)

    def cache_stream(self):
        return partial(ah.cache_stream, self.model, self.tokens, self.edit)

    def alignment(self):
        return partial(ah.alignment, self._caches()[1], self.red)

    def writes(self):
        return partial(ah.writes, self._caches()[0])

    def amplification(self):
        return partial(ah.amplification, *self._caches())

    def damage(self):
        return partial(ah.damage, *self._caches(), self.tokens[:, 4])

    def write_bound(self):
        return partial(ah.write_bound, self._caches()[1], self.edit)

    def check_contract(self):
        return partial(ah.check_contract, self._caches()[0], self.edit)

    def fit_leace(self):
        return lambda: ah.fit(self.model, self.tokens, token_labels=self.tokens.float()).leace()

    def loss_hooks(self):
        with ah.record(self.model) as recording:
            self.model(self.tokens, return_type=None)
        return lambda: ah.Anchor(self.red, 0.1)(recording, slice(4)) + ah.AntiSubspace(self.red)(recording)

    def site_map_figure(self):
        writes = ah.writes(self._caches()[0])
        return lambda: ah.plot.site_map(writes).figure.savefig(FILE, format="png")

    def ablate(self):
        return partial(ah.ablate, self.model, self.red)

    def save_and_load_model(self):
        return lambda: (self.model.save(FILE), ah.load(FILE))

    def save_and_load_patch(self):
        patch = ah.Patch(self._caches()[0]).at(2)
        return lambda: (patch.save(FILE), ah.load_edit(FILE))


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


@torch.no_grad()
def time_feature(feature, size):
    if (call := getattr(Case(size), feature)()) is None:
        return None
    first = seconds(call)
    return first, statistics.median(seconds(call) for _ in range(2 if first > 1 else 7)), peak_gb()


def time_training(threads, barrier, compile):
    torch.set_num_threads(threads)
    stepper = Stepper(ah.NGPT.untrained(ah.Architecture(), ah.colors.VOCABULARY), ah.Recipe(), seed=0)
    start = time.perf_counter()
    with stepper.running(compile):
        stepper.step(0)
        first = time.perf_counter() - start
        barrier.wait()
        return first, seconds(lambda: [stepper.step(step) for step in range(1, 201)]) / 200, peak_gb()


def isolated(function, *arguments, copies=1):
    with FORK.Pool(copies) as pool:
        return pool.starmap(function, [arguments] * copies, chunksize=1)


def time_command(*arguments):
    start = time.perf_counter()
    process = subprocess.Popen([COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, arguments
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def table(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def features(only):
    table("feature: steady ms (first call), peak GB", *SIZES)
    steady = {}
    for feature in (name for name in vars(Case) if not name.startswith("_") and only in name):
        timed = {size: isolated(time_feature, feature, size)[0] for size in SIZES}
        cells = (f"{t[1] * 1e3:,.1f} ({t[0] * 1e3:,.0f}), {t[2]:.1f}" if t else "–" for t in timed.values())
        row(feature.replace("_", " "), *cells)
        steady[feature] = timed["probe set"][1]
    return steady


def training():
    table("training", "steps a second", "seconds to the first step", "peak GB a run")
    per_step, cores = {}, os.cpu_count()
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{SCRATCH.name}/kernels"
    for name, runs, compile in [
        ("one run", 1, True),
        ("a run on each core", cores, True),
        ("one run, not compiled", 1, False),
    ]:
        with FORK.Manager() as manager:
            timed = np.array(isolated(time_training, cores // runs, manager.Barrier(runs), compile, copies=runs))
        per_step[f"training, {name}"] = 1 / (rate := (1 / timed[:, 1]).sum())
        row(name, f"{rate:.1f}", f"{timed[:, 0].max():.1f}", f"{timed[:, 2].max():.2f}")
    return per_step


def commands():
    table("command, from a cold start", "seconds", "peak GB")
    taken = {}
    for command in (
        "--help",
        "score either-t100",
        "score lam0 --json --posthoc --probes",
        "train --epochs 2 --out",
        "study --quick --out",
        "study --out",
    ):
        taken[command], peak = time_command(*command.split(), *[f"{SCRATCH.name}/out"] * command.endswith("--out"))
        row(
            f"`anchor-hooks {command.removesuffix(' --out')}`",
            f"{taken[command]:.2f}",
            "–" if command == "--help" else f"{peak:.2f}",
        )
    return taken


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", help="a script that prints train_step, score_ten_passes and probe_map as JSON")
    parser.add_argument("--only", default="", help="features whose name has this word, or 'training' or 'commands'")
    options = parser.parse_args()
    os.environ["MPLBACKEND"] = "agg"
    for name in ah.__all__:  # import everything before forking, so that no case pays for it
        getattr(ah, name)
    baseline = json.loads(subprocess.check_output([sys.executable, options.baseline])) if options.baseline else None
    ours = features(options.only)
    for part in (training, commands):
        ours |= part() if options.only in ("", part.__name__) else {}
    if baseline:
        against = dict.fromkeys(
            ["sweep_of_ten_with_writes", "sweep_of_ten_responses", "study --out"], "score_ten_passes"
        )
        against |= {"probe_map_with_forward": "probe_map"} | {name: "train_step" for name in ours if "training" in name}
        table("job", "seconds", "baseline job", "its seconds", "speed ratio")
        for name, job in against.items():
            if name in ours:
                row(name, f"{ours[name]:.4f}", job, f"{baseline[job]:.4f}", f"{baseline[job] / ours[name]:.3f}")


if __name__ == "__main__":
    main()
