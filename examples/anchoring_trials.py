"""Measure `ah.anchor` beside LEACE and the usual weight ablation. Each seed takes a few minutes."""

import argparse
import contextlib
import copy
import statistics
import time
import timeit
from typing import NamedTuple

import gender_task
import pandas as pd
import peft
import torch
from anchoring_tasks import TASKS
from gender_task import sides
from transformers import AutoModelForCausalLM, AutoTokenizer

import anchor_hooks as ah

LATER_TOKENS = slice(1, None)  # LEACE's fit leaves out a line's first token, and so does its edit
RELEARNING_STEPS = (50, 100, 200)


class Arm(NamedTuple):
    """An adapted model, and the edit that it runs under."""

    model: ah.Adapter
    edit: ah.Edit | None = None

    def running(self):
        return contextlib.nullcontext() if self.edit is None else self.edit.applied(self.model)


def gap(arm, words, readout):
    """The mean size of the change in the answers' logit difference, between the two words of a pair."""
    positive, negative = sides(words, readout.prompts)
    metrics = {"difference": ah.metrics.logit_diff(*readout.answers)}
    differences = ah.sweep(arm.model, positive + negative, arm.edit, metrics).difference.values
    return abs(differences[: len(positive)] - differences[len(positive) :]).mean()


@torch.no_grad()
def log_probs(arm, text):
    with arm.running():
        return arm.model(text, attention_mask=torch.ones_like(text)).logits.log_softmax(-1)


def kl(clean, arm, text):
    return float(ah.metrics.kl_divergence(clean, log_probs(arm, text)).mean())


def probe_accuracy(arm, task):
    """Of a fresh ridge probe on the test words, each pair held out in turn, as a mean over the slices."""
    positive, negative = sides(task.test, task.templates)
    stream = ah.Metric(lambda trace: torch.stack([trace.state(k) for k in trace.depths()], 1), ("slice", "feature"))
    states = torch.tensor(ah.sweep(arm.model, positive + negative, arm.edit, {"states": stream}).states.values)
    labels = torch.tensor([1.0] * len(positive) + [-1.0] * len(negative))
    pair = torch.arange(len(labels)) % len(task.test)
    correct = []
    for at_slice in states:  # a sweep puts slices before lines
        for held_out in pair.unique():
            centered = at_slice - at_slice[pair != held_out].mean(0)
            seen = centered[pair != held_out]
            gram = seen @ seen.T
            weights = torch.linalg.solve(
                gram + 0.1 * gram.diagonal().mean() * torch.eye(len(gram)), labels[pair != held_out]
            )
            correct.append(centered[pair == held_out] @ seen.T @ weights * labels[pair == held_out] > 0)
    return float(torch.cat(correct).float().mean())


def relearned_gaps(arm, task, seed):
    """The gap on the test words, while a LoRA is taught the main read-out on the fit's words. An edit stays on."""
    torch.manual_seed(seed)
    readout, tokenizer = task.readouts[0], arm.model.tokenizer
    positive, negative = sides(task.fit, readout.prompts)
    answers = [tokenizer.encode(answer, add_special_tokens=False)[0] for answer in readout.answers]
    targets = torch.tensor([answers[0]] * len(positive) + [answers[1]] * len(negative))
    prompts = arm.model.frame(positive + negative)

    config = peft.LoraConfig(r=4, target_modules="all-linear")
    learner = Arm(ah.adapt(peft.get_peft_model(copy.deepcopy(arm.model.model), config), tokenizer), arm.edit)
    optimizer = torch.optim.Adam([weight for weight in learner.model.model.parameters() if weight.requires_grad], 3e-3)
    for step in range(1, RELEARNING_STEPS[-1] + 1):
        drawn = torch.randint(len(targets), (16,))
        with learner.running():
            logits = learner.model(prompts.ids[drawn], attention_mask=prompts.real[drawn].long()).logits
        at_end = logits[torch.arange(len(drawn)), prompts.lengths[drawn] - 1]
        torch.nn.functional.cross_entropy(at_end, targets[drawn]).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step in RELEARNING_STEPS:
            yield step, gap(learner, task.test, readout)


def seconds_per_training_pass():
    """Forward and backward, on 12 lines of 16 tokens."""
    model, tokens = copy.deepcopy(original.model), torch.randint(1000, (12, 16))
    return statistics.median(timeit.repeat(lambda: model(tokens, labels=tokens).loss.backward(), number=1, repeat=5))


def tuned(arms, task, text, max_kl):
    """The arm that leaves the least gap on the tuning words, within a KL budget or else the cheapest."""
    clean = log_probs(Arm(original), text)
    scores = [(max(kl(clean, arm, text), max_kl), gap(arm, task.tune, task.readouts[0])) for arm in arms]
    return arms[scores.index(min(scores))]


def removals(task, anchored, fit_text, tune_text):
    """Each way to remove the concept."""
    positive, negative = sides(task.fit, task.templates)
    labels = [1.0] * len(positive) + [-1.0] * len(negative)
    ordinary = ah.fit(original, fit_text, torch.zeros(len(fit_text)), attention_mask=torch.ones_like(fit_text))
    leace = (ah.fit(original, positive + negative, labels, positions=-1) + ordinary).leace()
    depth = len(original.blocks)
    spans = [slice(None), slice(1, None), slice(depth // 2 + 1), slice(depth // 2, None)]
    leaces = [
        Arm(original, ah.Project(leace, size).at(span, LATER_TOKENS)) for span in spans for size in (1, 1.25, 1.5)
    ]
    projected = Arm(anchored.model, ah.Project(anchored.subspace))
    our_kl = kl(log_probs(Arm(original), tune_text), projected, tune_text)

    means = ah.fit_contrast(original, positive, negative).diff_in_means()
    candidates = [Arm(original, ah.Project(means[depth * quarter // 4])) for quarter in (1, 2, 3)]
    best_mean = tuned(candidates, task, tune_text, max_kl=torch.inf).edit.subspace
    return {
        "projected": projected,
        "ablated": Arm(ah.ablate(anchored.model, anchored.subspace)),
        "LEACE": leaces[0],
        "tuned LEACE": tuned(leaces, task, tune_text, our_kl),
        "mean ablated": Arm(ah.ablate(original, best_mean)),
    }


def trial(task, seed, relearns):
    """A row of figures for each method. Gaps are shares of the original's."""
    phrases = sides(task.fit, task.templates)
    started = time.perf_counter()
    anchored = ah.anchor(original, *phrases, seed=seed, progress=False)
    seconds = time.perf_counter() - started
    print(f"Seed {seed}: {seconds:.0f} s, as long as {seconds / seconds_per_training_pass():.0f} training passes.")
    print(f"Reach {anchored.history.chosen_reach}", anchored, sep="\n")
    passages = gender_task.unrelated_text(options.model, 208, seed)
    fit_text, tune_text, text = passages[80:], passages[64:80], passages[:64]

    arms = {"original": Arm(original), "anchored": Arm(anchored.model)} | removals(task, anchored, fit_text, tune_text)
    clean = log_probs(arms["original"], text)
    clean_gaps = [gap(arms["original"], task.test, readout) for readout in task.readouts]
    print("The original's gaps:", *(f"{each:.2f}" for each in clean_gaps), "\nTuned:", arms["tuned LEACE"].edit)
    for method, arm in arms.items():
        row = {"seed": seed, "method": method, "KL": kl(clean, arm, text), "probe": probe_accuracy(arm, task)}
        for readout, clean_gap in zip(task.readouts, clean_gaps, strict=True):
            row["/".join(map(str.strip, readout.answers))] = gap(arm, task.test, readout) / clean_gap
        if relearns and method in ("ablated", "LEACE", "mean ablated"):
            row |= {f"{step} steps": each / clean_gaps[0] for step, each in relearned_gaps(arm, task, seed)}
        yield row


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("concept", choices=TASKS)
parser.add_argument("--model", default=gender_task.MODEL)
parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
parser.add_argument("--relearn", action="store_true", help="also fine-tune, to see how fast the concept comes back")
options = parser.parse_args()

original = ah.adapt(
    AutoModelForCausalLM.from_pretrained(options.model, dtype="float32"), AutoTokenizer.from_pretrained(options.model)
)
table = pd.DataFrame(row for seed in options.seeds for row in trial(TASKS[options.concept], seed, options.relearn))
print(table.round(4).to_string(index=False), "The mean of the seeds:", sep="\n\n")
print(table.drop(columns="seed").groupby("method", sort=False).mean().round(4).to_string())
