"""Time every public feature, through Python and the command line.

    python examples/benchmarks/features.py [--only WORD]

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
import time
from pathlib import Path

import numpy as np
import torch
from cases import SCRATCH, SIZES, Case

import anchor_hooks as ah
from anchor_hooks.colors.training.task import color_training
from anchor_hooks.training.stepper import Stepper

ROUNDS = 5
FORK = multiprocessing.get_context("fork")
COMMAND = Path(sys.executable).with_name("anchor-hooks")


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
    training = color_training(ah.Recipe())
    stepper = Stepper(training.untrained(seed=0), training, seed=0)
    start = time.perf_counter()
    with stepper.running(compile):
        stepper.step(0)
        first = time.perf_counter() - start
        barrier.wait()
        return first, seconds(lambda: [stepper.step(step) for step in range(1, 201)]) / 200, peak_gb()


def isolated(function, *arguments, copies=1):
    with FORK.Pool(copies) as pool:
        return pool.starmap(function, [arguments] * copies, chunksize=1)


def time_command(command):
    start = time.perf_counter()
    process = subprocess.Popen(
        [COMMAND, *command.split()], cwd=SCRATCH.name, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def table(*names):
    print()
    row(*names)
    row(*["---"] * len(names))


def features(only):
    table("feature: steady ms (first call), peak GB", *SIZES)
    for feature in (name for name in vars(Case) if not name.startswith("_") and only in name):
        timed = {size: isolated(time_feature, feature, size)[0] for size in SIZES}
        cells = (f"{t[1] * 1e3:,.1f} ({t[0] * 1e3:,.0f}), {t[2]:.1f}" if t else "–" for t in timed.values())
        row(feature.replace("_", " "), *cells)


def time_runs(runs, compile=True):
    """Seconds for each step over all the runs, seconds to the first step, and peak GB."""
    with FORK.Manager() as manager:
        timed = isolated(time_training, os.cpu_count() // runs, manager.Barrier(runs), compile, copies=runs)
    firsts, steps, peaks = np.array(timed).T
    return 1 / (1 / steps).sum(), firsts.max(), peaks.max()


def training():
    table("training", "steps a second", "seconds to the first step", "peak GB a run")
    for name, runs, compile in [
        ("one run", 1, True),
        ("a run on each core", os.cpu_count(), True),
        ("one run, not compiled", 1, False),
    ]:
        step, first, peak = time_runs(runs, compile)
        row(name, f"{1 / step:.1f}", f"{first:.1f}", f"{peak:.2f}")


def commands():
    table("command, from a cold start", "seconds", "peak GB")
    isolated(save_large_model)
    for command in (
        "--help",
        "score either-t100",
        "score lam0 --json --posthoc --probes",
        "score twice-as-wide-and-deep.eqx",
        "train --epochs 2 --out runs",
        "study --quick --out out",
        "study --out out",
    ):
        taken, peak = time_command(command)
        row(f"`anchor-hooks {command}`", f"{taken:.2f}", "–" if command == "--help" else f"{peak:.2f}")


def save_large_model():
    Case("2 × wide and deep").model.save(f"{SCRATCH.name}/twice-as-wide-and-deep.eqx")


def goals():
    """In turns with the baseline, so that a machine whose speed drifts slows both alike."""

    def steady(feature):
        return isolated(time_feature, feature, "probe set")[0][1]

    jobs = {
        "ten passes with writes": ("ten_passes", lambda: steady("sweep_of_ten_with_writes")),
        "ten passes, responses only": ("ten_passes", lambda: steady("sweep_of_ten_responses")),
        "probe map with forward": ("probe_map", lambda: steady("probe_map_with_forward")),
        "training step, one run": ("train_step", lambda: time_runs(1)[0]),
        "training step, a run on each core": ("train_step", lambda: time_runs(os.cpu_count())[0]),
    }
    pairs = {job: [] for job in jobs}
    for _ in range(ROUNDS):
        theirs = json.loads(subprocess.check_output([sys.executable, Path(__file__).with_name("baseline.py")]))
        for job, (counterpart, ours) in jobs.items():
            pairs[job].append((ours(), theirs[counterpart]))
    table(f"job: medians of {ROUNDS} rounds", "seconds", "baseline", "ratio", "its range")
    for job, timed in pairs.items():
        ours, theirs = np.array(timed).T
        ratios = theirs / ours
        medians = f"{np.median(ours):.3g}", f"{np.median(theirs):.3g}", f"{np.median(ratios):.1f}×"
        row(job, *medians, f"{ratios.min():.1f}–{ratios.max():.1f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", default="", help="goals, training, commands, or a word in some features' names")
    options = parser.parse_args()
    os.environ["MPLBACKEND"] = "agg"
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{SCRATCH.name}/kernels"  # empty, so the first compile is timed whole
    for name in ah.__all__:  # import everything before forking, so that no case pays for it
        getattr(ah, name)
    if options.only not in ("goals", "training", "commands"):
        features(options.only)
    if options.only in ("", "training"):
        training()
    if options.only in ("", "commands"):
        commands()
    if options.only in ("", "goals"):
        goals()


if __name__ == "__main__":
    main()
