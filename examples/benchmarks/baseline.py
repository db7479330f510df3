"""The nGPT's three heavy jobs as a researcher would first write them, in eager PyTorch and NumPy.

    python examples/benchmarks/baseline.py [DEVICE]

Prints the median seconds of each as JSON. It uses nothing of anchor_hooks. The weights are random, which changes no
time.
"""

import json
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

D_MODEL, N_HEADS, D_HEAD, D_MLP, N_LAYERS, D_VOCAB = 64, 8, 8, 256, 4, 256
BATCH = 1024


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(D_MODEL, 3 * D_MODEL, bias=False), nn.Linear(D_MODEL, D_MODEL, bias=False)
        self.up, self.down = nn.Linear(D_MODEL, D_MLP, bias=False), nn.Linear(D_MLP, D_MODEL, bias=False)

    def forward(self, stream, cos, sin):
        lines, length, _ = stream.shape
        query, key, value = (x.transpose(1, 2) for x in self.qkv(stream).view(lines, length, 3, N_HEADS, -1).unbind(2))
        query, key = (F.normalize(rotary(x, cos, sin), dim=-1) for x in (query, key))
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True, scale=D_HEAD**0.5)
        stream = toward(stream, self.out(heads.transpose(1, 2).reshape(stream.shape)))
        return toward(stream, self.down(F.gelu(self.up(stream * D_MODEL**0.5))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(D_VOCAB, D_MODEL)
        nn.init.normal_(self.embedding.weight, std=D_MODEL**-0.5)
        self.blocks = nn.ModuleList(Block() for _ in range(N_LAYERS))

    def forward(self, tokens, edit=None):
        """The logits, and each slice's states before and after the edit."""
        frequencies = 1e-4 ** torch.linspace(0, 0.75, D_HEAD // 2)
        angles = torch.arange(tokens.shape[1])[:, None] * frequencies
        cos, sin = angles.cos(), angles.sin()
        stream, before, after = F.normalize(self.embedding(tokens), dim=-1), [], []
        for block in (None, *self.blocks):
            before.append(block(stream, cos, sin) if block else stream)
            stream = edit(before[-1]) if edit else before[-1]
            after.append(stream)
        return F.linear(stream, self.embedding.weight), before, after


def rotary(x, cos, sin):
    first, second = x[..., : D_HEAD // 2], x[..., D_HEAD // 2 :]
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


def toward(stream, output):
    return F.normalize(torch.lerp(stream, F.normalize(output, dim=-1), 1 / N_LAYERS), dim=-1)


def probe_lines():
    """The tokens of the 5,832 lines `op1 + op2 = answer`, and the three colors' levels `[line, color, channel]`."""
    levels = np.indices([6] * 6).reshape(2, 3, -1).transpose(2, 0, 1)
    levels = levels[(levels.sum(1) % 2 == 0).all(1)]
    levels = np.concatenate([levels, levels.sum(1, keepdims=True) // 2], 1)
    tokens = np.tile([0, 2, 0, 3, 0, 1], (len(levels), 1))
    tokens[:, ::2] = 4 + np.ravel_multi_index(levels.transpose(2, 0, 1), [6] * 3)
    return torch.tensor(tokens), levels


def train_step(model, optimizer):
    crops = torch.randint(D_VOCAB, (64, 65))
    logits, _, states = model(crops[:, :-1])
    on_axis = torch.stack([each[..., 0] for each in states])
    loss = F.cross_entropy(logits.view(-1, D_VOCAB), crops[:, 1:].reshape(-1)) + 0.1 * on_axis.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


@torch.no_grad()
def ten_passes(model, tokens):
    """Each with a projection at every slice, the answer's probability, and the angle of every write."""
    off_axis = torch.arange(D_MODEL).clamp(max=1).float()
    for _ in range(10):
        for batch in tokens.split(BATCH):
            logits, before, after = model(batch, lambda states: F.normalize(states * off_axis, dim=-1))
            logits[:, 3].softmax(-1).gather(1, batch[:, 4:5])
            for arrived, left in zip(before, after, strict=True):
                2 * ((arrived - left).norm(dim=-1) / 2).asin()


@torch.no_grad()
def probe_map(model, tokens, levels):
    """Ridge probes for each color's channels at every site. A level is predicted from the lines that lack it."""
    by_batch = [torch.stack(model(batch)[2]) for batch in tokens.split(BATCH)]
    sites = torch.cat(by_batch, 1).transpose(1, 2).flatten(0, 1).double().cpu().numpy()
    folds = [(channel / 5, (channel == level).any(1)) for channel in levels.transpose(2, 0, 1) for level in range(6)]
    for states in sites:
        for channel, held_out in folds:
            fitted = states[~held_out]
            center = fitted.mean(0)
            fitted -= center
            probe = np.linalg.solve(fitted.T @ fitted + 0.01 * np.eye(D_MODEL), fitted.T @ channel[~held_out])
            (states[held_out] - center) @ probe


def median_seconds(rounds, job, *arguments):
    times = []
    for _ in range(1 + rounds):
        start = time.perf_counter()
        job(*arguments)
        torch.zeros(1).item()  # waits for a GPU
        times.append(time.perf_counter() - start)
    return float(np.median(times[1:]))


if __name__ == "__main__":
    if sys.argv[1:] not in ([], ["cpu"]):
        torch.set_default_device(sys.argv[1])
    torch.empty(31 << 20, dtype=torch.uint8)  # glibc then reuses freed memory, as it does for anchor_hooks
    model, (tokens, levels) = Model(), probe_lines()
    seconds = {
        "train_step": median_seconds(30, train_step, model, torch.optim.Adam(model.parameters(), 1e-4)),
        "ten_passes": median_seconds(3, ten_passes, model, tokens),
        "probe_map": median_seconds(3, probe_map, model, tokens, levels),
    }
    print(json.dumps(seconds))
