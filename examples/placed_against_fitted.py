"""Compare an axis that was placed in training with directions that were searched for afterwards."""

import anchor_hooks as ah

lines = ah.colors.probe_lines()
anchored, plain = ah.load("either-t100"), ah.load("lam0")
colors, redness = ah.colors.TOKENS[:, None], ah.colors.REDNESS
graded, contrast = ah.fit(plain, colors, redness), ah.fit(plain, colors, redness >= 0.8)

fitted = {"difference in means": contrast.diff_in_means(), "ridge probe": graded.ridge(), "LEACE": graded.leace()}
for model, subspaces in ((anchored, {"placed axis": ah.Subspace.axis(0, 64)}), (plain, fitted)):
    edits = {name: ah.Project(subspace) for name, subspace in subspaces.items()}
    damage = ah.sweep(model, lines.tokens, edits, {"damage": ah.metrics.damage(lines.answer_tokens)}).damage
    for name, each in zip(edits, damage, strict=True):
        print(
            f"{name:>20}: damage {each[lines.red].mean():.3f} on red lines, {each[lines.nonred].mean():.3f} on non-red"
        )
