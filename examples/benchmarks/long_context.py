"""Each kind of call on a random Llama with 128,256 words and lines of 1,024 tokens, beside the plain way to do it.

    python examples/benchmarks/long_context.py [DEVICE]

On a CPU the model has 4 blocks of width 512, and on a GPU 16 of width 2,048. Prints Markdown.
"""

import statistics
import sys
import time
from contextlib import ExitStack, contextmanager

import torch
import torch.nn.functional as F
import transformers

import anchor_hooks as ah

DEVICE = torch.device(sys.argv[1] if sys.argv[1:] else "cpu")
WIDTH, DEPTH, LINES = (512, 4, 1) if DEVICE.type == "cpu" else (2048, 16, 8)
VOCABULARY, LENGTH, ROUNDS = 128_256, 1024, 3

torch.set_grad_enabled(False)
torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=WIDTH,
    intermediate_size=4 * WIDTH,
    num_hidden_layers=DEPTH,
    num_attention_heads=WIDTH // 64,
)
with DEVICE:
    model = transformers.LlamaForCausalLM(config).eval()
    tokens = torch.randint(3, VOCABULARY, (LINES, LENGTH))
subspace, blocks = ah.Subspace.random(WIDTH), model.model.layers
vector = subspace.basis[0].to(DEVICE)
edited_slices = range(1, DEPTH + 1, DEPTH // 4)
edits = [ah.Project(subspace).at(index) for index in edited_slices]


@contextmanager
def by_hand(*slices):
    def project(module, inputs, states):
        return states - (states @ vector)[..., None] * vector

    with ExitStack() as stack:
        for index in slices:
            stack.enter_context(blocks[index - 1].register_forward_hook(project))
        yield


def last_logits(context):
    with context:
        return model(tokens, logits_to_keep=1, use_cache=False).logits[:, -1]


def plain_logit_diffs():
    logits = torch.stack([last_logits(by_hand(index)) for index in edited_slices])
    return logits[..., 5] - logits[..., 6]


def plain_kl():
    def of_line(line):
        clean, found = model(line[None], use_cache=False).logits[0].log_softmax(-1), []
        for index in edited_slices:
            with by_hand(index):
                edited = model(line[None], use_cache=False).logits[0].log_softmax(-1)
            found.append(F.kl_div(edited, clean, reduction="batchmean", log_target=True))
        return torch.stack(found)

    return torch.stack([of_line(line) for line in tokens], 1)


def plain_states():
    return model.model(tokens, output_hidden_states=True, use_cache=False).hidden_states


def plain_direction():
    is_even, directions = tokens[:, 1:] % 2 == 0, []
    for states in plain_states():
        directions.append(F.normalize(states[:, 1:][is_even].mean(0) - states[:, 1:][~is_even].mean(0), dim=0))
    return directions[2]


def swept(metric):
    return ah.sweep(model, tokens, edits, {"value": metric}).value.values


JOBS = {
    "a forward pass, projected at every block": (
        lambda: last_logits(by_hand(*range(1, DEPTH + 1))),
        lambda: last_logits(ah.Project(subspace).at(slice(1, None)).applied(model)),
    ),
    "a logit difference under four edits": (plain_logit_diffs, lambda: swept(ah.metrics.logit_diff(5, 6))),
    "the KL at every token under four edits": (plain_kl, lambda: swept(ah.metrics.kl())),
    "a cache of the stream": (lambda: plain_states()[2], lambda: ah.cache_stream(model, tokens)["resid_post", 1]),
    "a difference in means at every slice": (
        plain_direction,
        lambda: ah.fit(model, tokens, token_labels=tokens % 2 == 0).diff_in_means()[2].basis[0],
    ),
}


def timed(call):
    start = time.perf_counter()
    result = torch.as_tensor(call()).float().cpu()
    return time.perf_counter() - start, result


print("| job | the plain way, seconds | ours | ratio |\n| --- | --- | --- | --- |")
for job, calls in JOBS.items():
    torch.testing.assert_close(*(timed(call)[1] for call in calls), atol=1e-3, rtol=0)
    rounds = [[timed(call)[0] for call in calls] for _ in range(ROUNDS)]
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    print(f"| {job} | {theirs:.3g} | {ours:.3g} | {theirs / ours:.1f}× |", flush=True)
