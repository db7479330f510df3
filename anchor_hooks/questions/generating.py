"""What a model writes under each of many edits."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import xarray as xr
from tqdm.auto import tqdm

from anchor_adapters.adapting import adapt
from anchor_adapters.base import Adapter, Model
from anchor_adapters.errors import AnchorHooksError, brief, whole_number
from anchor_adapters.frame import Frame
from anchor_adapters.inputs import Array, Lines, as_tensor
from anchor_adapters.scope import Editor, Scope, is_hooked, open_editors
from anchor_adapters.stacking import Stack
from anchor_hooks.analysis import metrics
from anchor_hooks.analysis.arms import Arms, Axes, check_distinct, check_stands_in, listed_arms, plan_of
from anchor_hooks.analysis.batching import Job, check_fits_as_one, in_batches, mixes_lines
from anchor_hooks.analysis.labelling import measured
from anchor_hooks.edits.plan import Plan
from anchor_hooks.questions.prompts import prompts_to_continue, shown_prompts
from anchor_hooks.questions.sampling import Sampler
from anchor_hooks.questions.texts import Texts

Scorer = Callable[[list[str]], Array]
Replies = list[tuple[int, ...]]
"""The new ids of each line, up to and including any end token."""

MAX_TEXTS = 10_000_000
_TOKENS_PER_BATCH = 2**14
_LINES_PER_BATCH = 128


def generate(
    model: Model,
    prompts: Lines,
    edits: Arms = None,
    scorers: Mapping[str, Scorer] | None = None,
    max_new_tokens: int = 32,
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    samples: int | None = None,
    seed: int = 0,
    fluency: bool = True,
    attention_mask: Array | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Texts:
    """Continue every prompt under every edit. Edits share batches, and compute once what they leave alike.

    Greedy text is what the model's own `generate` gives inside `edit.applied`, but for near ties. So a `transformers`
    model's end tokens and repetition penalty hold. Its own settings for sampling and beams are not used.

    Text that repeats itself has a good fluency too, so read some.

    Args:
        model: Any model.
        prompts: Text, chats, ids or a tokenizer's output.
        edits: As for `ah.sweep`: a dict by label, a list, a `Grid`, or a single one. None is the clean model.
        scorers: Functions from a list of texts to a number for each, by name. Each is tried on the prompts first.
        max_new_tokens: The most tokens to write for each.
        temperature: Above 0, tokens are sampled.
        top_p: When sampling, the share of the probability whose likeliest tokens may be drawn.
        samples: How many texts to sample for each, along a dimension `sample`.
        seed: Decides the samples. Every edit gets the same random numbers, so their texts part only where they differ.
        fluency: Whether to measure that, which takes one more pass over each distinct text.
        attention_mask: Which of the ids are real.
        batch_size: How many texts to write at a time, which bounds the memory.
        progress: Whether to show a progress bar.

    Returns:
        A Dataset over (edit, line, sample), which a notebook shows as a table. It has `text`, each scorer, and
        `fluency`: the clean model's loss on the new tokens, in nats, so lower is more fluent.
    """
    adapter, axes = adapt(model), Axes()
    steps = whole_number("max_new_tokens", max_new_tokens, 1)
    sampler = Sampler.checked(temperature, top_p, seed, samples)
    plans = [plan_of(model, adapter, arm) for arm in listed_arms(edits, axes)]
    frame = prompts_to_continue(adapter, prompts, attention_mask, steps, plans)
    shown = shown_prompts(prompts, frame)
    axes["line"] = list(range(len(shown)))
    if samples is not None:
        axes["sample"] = list(range(whole_number("samples", samples, 1, MAX_TEXTS)))
    copies = _copies(plans, samples or 1, len(shown))
    scorers = _tried(scorers, shown[:2] * 2, [*axes])

    writing = _Writing(frame, steps, sampler, open_editors(adapter))
    for other in {plan.adapter for plan in plans if plan.adapter.model is not adapter.model}:
        check_stands_in(other, adapter, frame, is_hooked(adapter))
    most_lines = writing.usual_batch_size() if batch_size is None else whole_number("batch_size", batch_size, 1)
    fewest_lines = len(shown) if batch_size is None and mixes_lines([*writing.enclosing, *plans]) else 1
    check_fits_as_one(fewest_lines, most_lines)
    replies: dict[_Copy, Replies] = {copy: [] for copy in copies}
    with tqdm(total=len(copies) * len(shown), desc=adapter.name, unit="text", disable=not progress) as bar:
        for some, lines in writing.batches(copies, max(most_lines, fewest_lines), fewest_lines):
            for copy, written in zip(some, writing.write(some, lines), strict=True):
                replies[copy] += written
                bar.update(len(written))

    in_order = [
        (line, replies[_Copy(plan, sample)][line])
        for plan, line, sample in itertools.product(plans, range(len(shown)), range(samples or 1))
    ]
    texts = [adapter.tokenization.decode_reply(reply) for _, reply in in_order]
    columns = {"text": np.array(texts, dtype=object)}
    if fluency:
        columns["fluency"] = _fluency(adapter, frame, in_order, batch_size)
    columns |= {name: _scores(name, scorer, texts) for name, scorer in scorers.items()}
    shape = [len(labels) for labels in axes.values()]
    variables = {name: xr.Variable([*axes], values.reshape(shape)) for name, values in columns.items()}
    return Texts(variables, axes | {"prompt": ("line", np.array(shown, dtype=object))})


class _Copy(NamedTuple):
    """One way to continue the prompts."""

    plan: Plan
    sample: int


@dataclass(frozen=True)
class _Writing:
    """What all the batches of one call share. The `enclosing` edits are those of `applied` blocks around it."""

    prompts: Frame
    steps: int
    sampler: Sampler
    enclosing: Sequence[Editor]

    def usual_batch_size(self) -> int:
        return max(min(_TOKENS_PER_BATCH // (self.prompts.shape[1] + self.steps), _LINES_PER_BATCH), 1)

    def batches(
        self, copies: Sequence[_Copy], most_lines: int, fewest_lines: int
    ) -> Iterator[tuple[list[_Copy], slice]]:
        """As many copies as fit, since they share their prompts' work, and then as many lines."""
        by_model: dict[torch.nn.Module, list[_Copy]] = {}
        for copy in copies:
            by_model.setdefault(copy.plan.adapter.model, []).append(copy)
        for own in by_model.values():
            adapter = own[0].plan.adapter
            stacked = 1 if adapter.has_others_hooks() else min(len(own), most_lines // fewest_lines)
            lines = most_lines // stacked if adapter.can_pad_left or not self.prompts.is_padded else 1
            for line, first in itertools.product(range(0, self.prompts.shape[0], lines), range(0, len(own), stacked)):
                yield own[first : first + stacked], slice(line, line + lines)

    @torch.no_grad()
    def write(self, copies: Sequence[_Copy], lines: slice) -> list[Replies]:
        """Each copy's replies to some lines."""
        adapter, batch = copies[0].plan.adapter, self.prompts.batch(lines)
        used = batch.real.any(0) if not adapter.can_pad_left else slice(None)
        batch = replace(batch, real=batch.real[:, used], tokens=batch.ids[:, used]).to(adapter.W_E.device)
        stack = Stack(batch, [[*self.enclosing, copy.plan] for copy in copies])
        numbers = range(self.prompts.shape[0])[lines]
        choose = self.sampler.chooser([(line, copy.sample) for copy in copies for line in numbers])

        def work() -> torch.Tensor:
            return adapter.continuations(stack.frame, self.steps, choose)

        written = Scope(adapter, [stack]).generate(stack.frame, self.steps, work).tolist()
        ends = set(adapter.end_tokens)
        return [[_up_to_an_end(ids, ends) for ids in written[rows]] for rows in stack.rows]


def _copies(plans: Sequence[Plan], samples: int, lines: int) -> list[_Copy]:
    if (count := len(plans) * samples * lines) > MAX_TEXTS:
        raise AnchorHooksError(f"That would be {count:,} texts, and one call writes up to {MAX_TEXTS:,}.")
    return [_Copy(plan, sample) for plan in plans for sample in range(samples)]


def _up_to_an_end(ids: list[int], ends: set[int]) -> tuple[int, ...]:
    length = next((number for number, token in enumerate(ids, 1) if token in ends), len(ids))
    return tuple(ids[:length])


def _fluency(
    adapter: Adapter, prompts: Frame, replies: list[tuple[int, tuple[int, ...]]], batch_size: int | None
) -> np.ndarray:
    """The loss of each reply, given as its line and its ids."""
    distinct = list(dict.fromkeys(replies))
    openings = [ids[real].tolist() for ids, real in zip(prompts.ids, prompts.real, strict=True)]
    lines = [[*openings[line], *reply] for line, reply in distinct]
    is_real = [[True] * len(each) for each in lines]
    frame = replace(adapter.frame(lines, is_real), prompt_ends=prompts.lengths[[line for line, _ in distinct]])
    # A job of our own, without the edits of any `applied` block around the call.
    job = Job(adapter, adapter.stream[-1:], range(frame.shape[1]), (), adapter.has_others_hooks())
    loss, losses = metrics.loss("generated"), list[float]()
    in_batches(job, frame, lambda batch: measured("fluency", loss, batch.clean()).tolist(), losses.extend, batch_size)
    by_reply = dict(zip(distinct, losses, strict=True))
    return np.array([by_reply[each] for each in replies])


def _tried(scorers: object, texts: list[str], dims: list[str]) -> Mapping[str, Scorer]:
    """The scorers, once each has scored a few texts, so that a faulty one fails before the long work."""
    scorers = {} if scorers is None else scorers
    if not isinstance(scorers, Mapping) or not all(map(callable, scorers.values())):
        raise AnchorHooksError(f"scorers must be a dict of functions by name, not {brief(scorers)}.")
    check_distinct(["text", "fluency", "prompt", *dims, *scorers], "scorers, results")
    for name, scorer in scorers.items():
        _scores(name, scorer, texts)
    return scorers


def _scores(name: str, scorer: Scorer, texts: list[str]) -> np.ndarray:
    scores = as_tensor(f"What the scorer {name!r} returns", scorer(list(texts))).detach().cpu()
    if scores.shape != (len(texts),):
        raise AnchorHooksError(
            f"The scorer {name!r} gets a list of texts, and must return one number for each. "
            f"For {len(texts)} it returned shape {list(scores.shape)}."
        )
    return scores.double().numpy()
