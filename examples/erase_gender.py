"""Erase grammatical gender from distilgpt2, and measure it on nouns that no fit has seen."""

from pathlib import Path

import gender_task as task

import anchor_hooks as ah

options, model = task.options(__doc__), task.load()
passages = task.unrelated_text(task.MODEL, 8 if options.quick else 384, seed=0, with_bos=True)
fit_text, text = passages[::3], passages[[index for index in range(len(passages)) if index % 3]]
nouns, among_text = task.fit_gender(model, fit_text)
means, random = nouns.diff_in_means(), ah.Subspace.random(model.cfg.d_model)

edits = {
    "difference in means": ah.Project(means),
    "LEACE, nouns alone": ah.Project(nouns.leace()),
    "LEACE, nouns among text": ah.Project(among_text.leace()),
    "lobe at 0.05": task.two_sided_lobe(means, 0.05),
    "lobe at 0.1": task.two_sided_lobe(means, 0.1),
    "random direction": ah.Project(random),
}
print(f"At every slice, with {text.numel():,} tokens of unrelated text:")
placed = {name: edit.at(positions=task.AFTER_BOS) for name, edit in edits.items()}
task.show(task.evaluate(model, {"clean": None} | placed, task.TEST, text))

# Choosing an edit: one sweep over slices and strengths, with a control.
grid = ah.Grid(
    lambda fit, slice, strength: ah.Project(fit, strength).at(slice, task.AFTER_BOS),
    fit={"difference in means": means, "LEACE": among_text.leace(), "random": random},
    slice=[3] if options.quick else range(7),
    strength=[0, 0.5, 1],
)
swept = task.evaluate(model, grid, task.TUNE, text[:32])
removed = (1 - swept.gap / swept.gap.sel(strength=0, drop=True)).rename("share of the gap removed")
print("Share of the gap removed by one slice at full strength:")
print(removed.sel(strength=1).to_pandas().round(2))
Path(options.out).mkdir(parents=True, exist_ok=True)
ah.plot.frontier(removed, swept.kl, by="fit").figure.savefig(Path(options.out) / "gender-frontier.png", dpi=130)
