"""One checkpoint's scores, as JSON or as a table for a terminal."""

import xarray as xr

from anchor_adapters.io.container import Document
from anchor_hooks.colors.studies.statistics import GROUP_MEANS, plain, summarize


def as_json(scores: xr.Dataset) -> Document:
    """One checkpoint's statistics by intervention. Maps are `[slice][position]`."""
    summary = summarize(scores)

    def keyed(values: xr.DataArray) -> Document:
        labels = values[values.dims[0]].values.tolist()
        return dict(zip(labels, map(plain, values.values), strict=True))

    clean = summary.sel(edit="clean")
    document: Document = {
        "clean": {
            "accuracy": keyed(clean.accuracy),
            "response": keyed(clean.response),
            "write_bound": plain(clean.write_bound),
            "mean_alignment": plain(clean.mean_alignment.sel(group="all")),
            "mean_alignment_red": plain(clean.mean_alignment.sel(group="red")),
        }
    }
    for name in summary.edit.values[1:].tolist():
        arm = summary.sel(edit=name)
        document[name] = {key: keyed(arm[key]) for key in (*GROUP_MEANS, "red_answers")}
        document[name] |= {key: plain(arm[key]) for key in ("damage_by_bin", "q99_write_nonred", "red_answer_distance")}
    return document | ({"strict_r2": plain(scores.strict_r2)} if "strict_r2" in scores else {})


def as_text(scores: xr.Dataset) -> str:
    """Accuracy and damage by intervention, then any probe maps."""
    summary = summarize(scores).sel(group=["red", "nonred"])
    clean = summary.accuracy.sel(edit="clean").values
    names = summary.edit.values[1:]
    width = max(len("intervention"), *map(len, names))
    lines = [f"{'intervention':<{width}}   red accuracy   non-red accuracy   red damage   non-red damage"]
    for name in names:
        accuracy = summary.accuracy.sel(edit=name).values
        damage = summary.damage.sel(edit=name).values
        red, nonred = (f"{before:.3f} → {after:.3f}" for before, after in zip(clean, accuracy, strict=True))
        lines.append(f"{name:<{width}}{red:>15}{nonred:>19}{damage[0]:>z13.3f}{damage[1]:>z17.3f}")
    for target in scores.target.values if "strict_r2" in scores else ():
        r2 = scores.strict_r2.sel(target=target).mean("channel")
        lines += [
            "",
            f"Strict R² for {target}, mean of R, G and B",
            "slice" + "".join(map("{:>9}".format, r2.role.values)),
        ]
        lines += [f"{index:>5}" + "".join(map("{:>z9.2f}".format, row)) for index, row in enumerate(r2.values)]
    return "\n".join(lines)
