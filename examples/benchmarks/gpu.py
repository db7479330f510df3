"""The nGPT's heavy jobs on a GPU, beside baseline.py on the same one.

    python examples/benchmarks/gpu.py

Prints Markdown.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from baseline import median_seconds
from cases import Case

import anchor_hooks as ah
from anchor_hooks.colors.training.task import color_training

SEEDS = {"either-t100": 9, "lam0": 3, "lam0.1": 3, "end90-hold30": 3}
RUNS = [(condition, seed) for condition, count in SEEDS.items() for seed in range(count)]


def seconds_to_train_all(kernels):
    """In a new Python, imports included."""
    start = time.perf_counter()
    program = f"import anchor_hooks as ah; ah.train_many({RUNS}, progress=False)"
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"TORCHINDUCTOR_CACHE_DIR": kernels}, check=True)
    return time.perf_counter() - start


def row(job, ours, theirs):
    print(f"| {job} | {ours:.3g} | {theirs:.3g} | {theirs / ours:.1f}× |", flush=True)


baseline = json.loads(subprocess.check_output([sys.executable, Path(__file__).with_name("baseline.py"), "cuda"]))
print(f"| on {torch.cuda.get_device_name()} | seconds | baseline | ratio |\n| --- | --- | --- | --- |")

case = Case("probe set")
case.model.to("cuda")
row("ten passes with writes", median_seconds(5, case.sweep_of_ten_with_writes()), baseline["ten_passes"])
row("ten passes, responses only", median_seconds(5, case.sweep_of_ten_responses()), baseline["ten_passes"])
row("probe map with forward", median_seconds(5, case.probe_map_with_forward()), baseline["probe_map"])

steps = len(RUNS) * color_training(ah.Recipe()).steps
with tempfile.TemporaryDirectory() as kernels:
    row("all 18 runs, compiling their kernels", seconds_to_train_all(kernels), steps * baseline["train_step"])
    row("all 18 runs, again", seconds_to_train_all(kernels), steps * baseline["train_step"])
