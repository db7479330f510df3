"""Erase gender from distilgpt2 with LEACE, and audit the edit on nouns that the fit never saw."""

from pathlib import Path

import gender_task as task
from transformers import AutoModelForCausalLM, AutoTokenizer

import anchor_hooks as ah

options = task.options(__doc__)
model = ah.adapt(AutoModelForCausalLM.from_pretrained(task.MODEL), AutoTokenizer.from_pretrained(task.MODEL))
text = task.unrelated_text(task.MODEL, 4 if options.quick else 160, seed=0)
_, among_text = task.fit_gender(model, text[len(text) // 4 :])
erase = ah.Project(among_text.leace()).at(positions=slice(1, None))

nouns, templates = task.TUNE + task.TEST, task.FIT_TEMPLATES[: 2 if options.quick else None]
male, female = task.sides(nouns, templates)
audit = ah.audit(
    model,
    erase,
    male + female,
    labels=["male"] * len(male) + ["female"] * len(female),
    text=text[: len(text) // 4],
    groups=[pair[0] for pair in nouns] * 2 * len(templates),  # so a probe is scored on pairs that it never saw
    slices=[3] if options.quick else None,
)
print(audit)
audit.save(Path(options.out) / "audit.html")
