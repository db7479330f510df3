"""Place edits per slice and position, chain them, and keep the result in a file."""

import tempfile
from pathlib import Path

import anchor_hooks as ah

model = ah.load("either-t100", seed=0)
red = ah.Subspace.axis(0, d_model=64)
edit = ah.Project(red).at(slices=[0, 1], positions=["op1", "op2"]) >> ah.Lobe(red, threshold=0.5).at(slices=[2, 3, 4])

with tempfile.TemporaryDirectory() as folder:
    edit.save(Path(folder) / "edit.safetensors")
    edit = ah.load_edit(Path(folder) / "edit.safetensors")

_, cache = ah.run_with_cache(model, "cf00 + c3cc =", edit)
print(
    edit, "wrote, in radians:", ah.writes(cache).sel(line=0).swap_dims(position="role").to_pandas().round(2), sep="\n"
)
