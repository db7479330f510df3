import numpy as np
import pytest
import xarray as xr
from matplotlib import pyplot

import anchor_hooks as ah
from helpers import close, direction, random_tokens, refused

EDIT = ah.Project(direction())


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


def test_a_site_map_shows_the_mean_over_ragged_lines(any_model):
    writes = ah.writes(ah.cache_stream(any_model, [[5, 6], [7, 8, 9]], EDIT))
    close(np.array(ah.plot.site_map(writes).images[0].get_array()), writes.mean("line"))


def test_probe_traces_draw_a_bar_for_each_site_on_the_given_axes():
    r2 = xr.DataArray([[-1, 0.25], [0.5, 1]], {"slice": [0, 1], "position": [0, 1]})
    ax = pyplot.subplots()[1]
    assert ah.plot.probe_traces(r2, ax) is ax
    heights = np.array([bar.get_height() for bar in ax.patches])
    close(heights / heights.max(), [0, 0.25, 0.5, 1])
    assert [bar.get_y() for bar in ax.patches] == [0, 0, 1, 1]


def test_a_site_map_of_heads_is_by_layer_and_head(ngpt):
    edit = ah.Project(ah.Subspace.random(6)).at(point="z", layers=1, heads=1)
    writes = ah.writes(ah.cache_stream(ngpt, random_tokens(3, 4), edit, point="z"), point="z")
    shown = np.array(ah.plot.site_map(writes).images[0].get_array())
    assert (shown > 0).tolist() == [[False, False], [False, True], [False, False]]


def test_the_frontier_is_the_best_effect_at_each_cost_and_labels_stay_text():
    coords = {"kind": [r"$\bad$"], "strength": [1, 2, 3]}
    effect, cost = xr.DataArray([[3.0, 1, 2]], coords), xr.DataArray([[0.2, 0.1, 0.3]], coords)
    ax = ah.plot.frontier(effect, cost.expand_dims(text=2), by="kind")
    ax.figure.canvas.draw()
    assert ax.lines[0].get_xydata().tolist() == [[0.1, 1], [0.2, 3], [0.3, 3]]


def test_points_are_drawn_in_their_own_colors():
    values, colors = xr.DataArray([0.1, 0.9], dims="line"), [[1, 0, 0], [0, 0.2, 1]]
    assert ah.plot.damage_cloud(values, values, colors=colors).collections[0].get_facecolors()[:, :3].tolist() == colors


def test_the_amplification_figure_takes_the_analysis_as_it_comes(ngpt):
    ratio = ah.amplification(*(ah.cache_stream(ngpt, random_tokens(3, 4), edit) for edit in (EDIT, None)), -1)
    x, y = np.array(ah.plot.amplification(ratio).collections[0].get_offsets()).T
    close(y / x, ratio)


def test_shaded_tokens_stay_text():
    model = ah.NGPT.untrained(ah.Architecture(), ["<script>", "&"])
    cache = ah.cache_stream(model, ["<script> &", "&"])
    html = ah.plot.tokens(ah.alignment(cache, ah.Subspace.axis(0, 64)), cache)._repr_html_()
    assert "<script>" not in html
    assert (html.count("&lt;script&gt;"), html.count("<span")) == (1, 3)


def test_the_wrong_result_is_named():
    with refused(r"dimensions \['slice', 'position'\]"):
        ah.plot.site_map(xr.DataArray([1.0], dims="line"))
