"""Mutate valid files, and check that each reader gives a working result or our own error.

`python tests/fuzzing.py ROUNDS [SEED]` runs it under a memory cap, and prints the counts.
"""

import hashlib
import json
import random
import resource
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import anchor_hooks as ah
from anchor_adapters.ngpt.formats import MODEL_FORMAT
from anchor_hooks.edits.edit import EDIT_FORMAT

DATA = Path(__file__).parent / "data"
TOKENS = [[1, 2, 3], [3, 2, 1]]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    10**30,
    1e308,
    float("nan"),
    "",
    "../x",
    "0",
    [],
    [[]],
    [0],
    {},
    {"type": "Token"},
]


def mutate_bytes(data, rng):
    at = rng.randrange(min(len(data), rng.choice([16, 600, len(data)])))
    noise = rng.choice([rng.randbytes(rng.randint(1, 8)), b"9" * rng.randint(1, 20)])
    return data[:at] + rng.choice([b"", noise + data[at:], noise + data[at + len(noise) :], data[at + 1 :]])


def mutate_json(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    copy, key = value.copy(), rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del copy[key]
    else:
        copy[key] = mutate_json(copy[key], rng)
    return copy


def mutate_header(data, rng):
    line, newline, rest = data.partition(b"\n")
    return json.dumps(mutate_json(json.loads(line), rng)).encode() + newline + rest


def repacker(file_format, path):
    """Mutations behind a valid checksum, which reach the code past it."""

    def mutate(data, rng):
        document, tensors = file_format.read(path)
        if rng.random() < 0.7:
            return file_format.pack(mutate_json(document, rng), tensors)
        name = rng.choice(sorted(tensors))
        tensor = tensors[name]
        return file_format.pack(
            document, tensors | {name: rng.choice([tensor[None], tensor[:0], tensor.long(), tensor / 0, tensor * 9])}
        )

    return mutate


def fuzz(folder, rounds, seed):
    model, rng, outcomes = ah.load(DATA / "model-v1.safetensors"), random.Random(seed), Counter()
    model.save(folder / "model.eqx")
    eqx = (folder / "model.eqx").read_bytes()
    digest, ref = hashlib.sha256(eqx).hexdigest(), folder / "refs/reports/m2/x/checkpoints/a-s0.json"
    for path in (ref, blob := folder / f"cas/{digest[:2]}/{digest}"):
        path.parent.mkdir(parents=True)
    blob.write_bytes(eqx)
    listing = json.dumps({"children": [{"name": "checkpoint.eqx", "sha256": digest}]}).encode()

    def use_model(path):
        loaded = ah.load(path)
        with suppress(ah.AnchorHooksError):
            loaded(TOKENS)

    def use_edit(path):
        edit = ah.load_edit(path)
        with suppress(ah.AnchorHooksError):
            assert ah.run_with_cache(model, TOKENS, edit)[0].isfinite().all(), edit

    model_file, edit_files = DATA / "model-v1.safetensors", sorted(DATA.glob("edit-v*.safetensors"))
    targets = [
        (eqx, mutate_header, folder / "file", use_model),
        (listing, mutate_header, ref, lambda _: use_model(folder)),
        (model_file.read_bytes(), repacker(MODEL_FORMAT, model_file), folder / "file", use_model),
        *((file.read_bytes(), repacker(EDIT_FORMAT, file), folder / "file", use_edit) for file in edit_files),
    ]
    slowest = 0
    for _ in range(rounds):
        for data, mutate_structure, path, use in targets:
            path.write_bytes(rng.choice([mutate_bytes, mutate_structure])(data, rng))
            start = time.perf_counter()
            try:
                use(path)
                outcomes["loaded"] += 1
            except ah.AnchorHooksError:
                outcomes["refused"] += 1
            slowest = max(slowest, time.perf_counter() - start)
    return {**outcomes, "slowest_seconds": round(slowest, 3)}


if __name__ == "__main__":
    ah.load(DATA / "model-v1.safetensors")(TOKENS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(fuzz(Path(folder), int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)))
