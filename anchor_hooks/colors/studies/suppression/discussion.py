"""What anchoring bought and what it didn't, in sentences that follow from the runs at hand."""

from anchor_hooks.colors.studies.page import Item, Section, number
from anchor_hooks.colors.studies.statistics import noise_floor
from anchor_hooks.colors.studies.suppression.fairness import Pick, anchored_pick, post_hoc_pick
from anchor_hooks.colors.studies.suppression.results import Results


def section(results: Results, control: Results | None) -> Section:
    """The chapter's last section."""
    items: list[Item] = [_without_a_search(results, control)]
    if (post_hoc := post_hoc_pick(control)) is None:
        items.append(
            "This study has no tuned edits of un-anchored runs, so it can't say how anchoring compares with those."
        )
    else:
        items.append(_against_tuning(anchored_pick(results), post_hoc))
    items.append(f"The verdicts are of the seeds' mean, and a user has one run. {misses_in_words(results)}")
    return Section("Discussion", items)


def misses_in_words(results: Results) -> str:
    """Which gates single runs miss."""
    by_seed = results.verdicts_by_seed.values()
    sentences = []
    for name in results.verdicts():
        figures = [verdicts[name].figure or 0 for verdicts in by_seed if verdicts[name].verdict != "holds"]
        if figures:
            worst = f", the worst at {max(figures):.1f} × its bound" if name == "H4" else ""
            sentences.append(f"{name} is missed by {len(figures)} of {len(by_seed)} runs{worst}.")
    return " ".join(sentences) or "Here every run meets every gate."


def _without_a_search(results: Results, control: Results | None) -> str:
    def outcome(each: Results, arm: str) -> str:
        accuracy, deficit = each.mean("accuracy", arm, "red"), float(each.deficit(arm).mean())
        return f"a red accuracy of {number(accuracy)} at a non-red deficit of {number(deficit)}"

    words = (
        "What anchoring gives is a direction that is known in advance, and the same at every slice. With no fit, gate "
        f"or tuning, projecting it out leaves {outcome(results, 'primary')}, and removing it from the weights "
        f"{outcome(results, 'ablate')}."
    )
    if control is None:
        return words
    fitted = outcome(control, "diff-in-means@op1-fit")
    return f"{words} Used as plainly, the un-anchored difference in means leaves {fitted}."


def _against_tuning(anchored: Pick, post_hoc: Pick) -> str:
    ours, theirs = float(anchored.errors.mean()), float(post_hoc.errors.mean())
    floor = noise_floor(anchored.errors, post_hoc.errors)
    noise = f"the noise between seeds ({number(floor)})"
    if not floor >= 0:
        reading = "There are too few seeds to say whether the difference is more than noise."
    elif abs(ours - theirs) <= floor:
        reading = f"The difference is within {noise}, so these runs don't show that anchoring is more selective."
    else:
        winner = "anchoring" if ours < theirs else "the tuned edit"
        reading = f"The difference is beyond {noise}, so {winner} is the more selective."
    between = [number(float(each.between_deficit.mean())) for each in (anchored, post_hoc)]
    return (
        f"With the best of the study's arms, the anchored runs' errors are {number(ours)}. With the best fitted edit, "
        f"the un-anchored runs' are {number(theirs)}. {reading} On the lines in between, they lose {between[0]} and "
        f"{between[1]}. A gated edit exists only as a hook, where the anchored axis can leave the weights for good."
    )
