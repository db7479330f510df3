"""Find where in the stream each color of a line can be read. Writes probe-maps.png."""

from matplotlib import pyplot

import anchor_hooks as ah

lines = ah.colors.probe_lines()
cache = ah.cache_stream(ah.load("either-t100"), lines.tokens)
targets = dict(zip(("op1", "op2", "ans"), lines.rgb.swapaxes(0, 1), strict=True))
r2 = ah.probe_map(cache, targets).r2.assign_coords(channel=list("RGB"))

figure, axes = pyplot.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
for ax, target in zip(axes, targets, strict=True):
    ah.plot.probe_traces(r2.sel(target=target), ax).set_title(f"The color of {target}")
figure.savefig("probe-maps.png")
print(r2.mean("channel").sel(slice=4).swap_dims(position="role").to_pandas().round(2))
