"""What features.py times."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import anchor_hooks as ah
from anchor_hooks.colors.studies.arms import anchored_arms

SIZES = ["one line", "probe set", "10 × probe set", "2 × wide and deep", "random lines"]
SCRATCH = tempfile.TemporaryDirectory()
FILE = Path(SCRATCH.name) / "file"


class Case:
    """Each method prepares one feature, and returns the call to time."""

    def __init__(self, size):
        probe = ah.colors.probe_lines()
        self.model = ah.load("either-t100")
        self.lines = {"one line": probe[:1], "10 × probe set": probe[np.tile(np.arange(len(probe)), 10)]}.get(
            size, probe
        )
        self.tokens = self.lines.tokens.clone()
        if size == "2 × wide and deep":
            architecture = ah.Architecture(n_embd=128, n_head=16, n_ff=512, n_layer=8)
            self.model = ah.NGPT.untrained(architecture, ah.colors.VOCABULARY)
        if size == "random lines":  # next to no prefix is shared
            self.tokens = torch.randint(4, 220, self.tokens.shape, generator=torch.Generator().manual_seed(0))
        self.red = ah.Subspace.axis(0, self.model.cfg.d_model)
        self.edit = ah.Project(self.red)

    def _ten_passes(self, **metrics):
        metrics["response"] = ah.metrics.response(self.tokens[:, 4])
        return partial(ah.sweep, self.model, self.tokens, {"clean": None} | anchored_arms(self.red), metrics)

    def _caches(self):
        return [ah.cache_stream(self.model, self.tokens, edit) for edit in (self.edit, None)]

    def sweep_of_ten_with_writes(self):
        return self._ten_passes(write=ah.metrics.writes(), displacement=ah.metrics.displacement(slice=None))

    def sweep_of_ten_responses(self):
        return self._ten_passes()

    def probe_map_with_forward(self):
        if len(self.lines) > 1:
            return lambda: ah.probe_map(ah.cache_stream(self.model, self.tokens), self.lines.rgb)

    def forward(self):
        return partial(self.model, self.tokens)

    def forward_with_four_operators(self):
        edit = self.edit >> ah.Lobe(self.red, 0.5) >> ah.Repel(self.red, 0.5, 0.2) >> ah.Steer(self.red, 0.1)
        return edit.applied(self.model)(partial(self.model, self.tokens))

    def forward_with_fwd_hooks(self):
        return lambda: self.model.run_with_hooks(self.tokens, fwd_hooks=self.edit.fwd_hooks(self.model))

    def forward_with_clamp_and_condition(self):
        edit = ah.Clamp(self.red, 0.1).when(self.red, above=0.3)
        return edit.applied(self.model)(partial(self.model, self.tokens))

    def forward_with_edits_inside_blocks(self):
        return self.edit.at(point="mlp_out").applied(self.model)(partial(self.model, self.tokens))

    def forward_with_hooks_on_heads(self):
        hooks = [(lambda name: name.endswith("hook_z"), lambda z, hook: z)]
        return partial(self.model.run_with_hooks, self.tokens, fwd_hooks=hooks)

    def forward_with_patch(self):
        return ah.Patch(self._caches()[0]).at(2).applied(self.model)(partial(self.model, self.tokens))

    def generate_two_tokens_edited(self):
        return self.edit.applied(self.model)(partial(self.model.generate, self.tokens[:, :4], 2, do_sample=False))

    def run_with_cache_of_slices(self):
        names = ["blocks.0.hook_resid_pre", *(name for name in self.model.hook_dict if name.endswith("resid_post"))]
        return partial(ah.run_with_cache, self.model, self.tokens, self.edit, names_filter=names)

    def cache_stream(self):
        return partial(ah.cache_stream, self.model, self.tokens, self.edit)

    def alignment(self):
        return partial(ah.alignment, self._caches()[1], self.red)

    def writes(self):
        return partial(ah.writes, self._caches()[0])

    def displacement(self):
        return partial(ah.displacement, *self._caches(), slice=None)

    def amplification(self):
        return partial(ah.amplification, *self._caches())

    def damage(self):
        return partial(ah.damage, *self._caches(), self.tokens[:, 4])

    def write_bound(self):
        return partial(ah.write_bound, self._caches()[1], self.edit)

    def check_contract(self):
        return partial(ah.check_contract, self._caches()[0], self.edit)

    def fit_leace(self):
        return lambda: ah.fit(self.model, self.tokens, token_labels=self.tokens.float()).leace()

    def fit_pca_and_inlp(self):
        def call():
            fit = ah.fit(self.model, self.tokens, token_labels=self.tokens.float())
            return fit.pca(4), fit.inlp()

        return call

    def fit_contrast(self):
        return lambda: ah.fit_contrast(self.model, self.tokens[:, :3], self.tokens[:, :4]).diff_in_means()

    def loss_hooks(self):
        with ah.record(self.model) as recording:
            self.model(self.tokens, return_type=None)
        return lambda: ah.Anchor(self.red, 0.1)(recording, slice(4)) + ah.AntiSubspace(self.red)(recording)

    def site_map_figure(self):
        writes = ah.writes(self._caches()[0])
        return lambda: ah.plot.site_map(writes).figure.savefig(FILE.with_suffix(".png"))

    def ablate(self):
        return partial(ah.ablate, self.model, self.red)

    def save_and_load_model(self):
        return lambda: (self.model.save(FILE), ah.load(FILE))

    def save_and_load_patch(self):
        patch = ah.Patch(self._caches()[0]).at(2)
        return lambda: (patch.save(f"{FILE}-edit"), ah.load_edit(f"{FILE}-edit"))
