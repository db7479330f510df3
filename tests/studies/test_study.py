import json
import os
from html.parser import HTMLParser

import numpy as np
import pytest
import xarray as xr
from click.testing import CliRunner

import anchor_hooks as ah
from anchor_hooks.cli import main
from helpers import close, refused, tiny_ngpt

HOSTILE = '<img src=x onerror="alert(1)">&amp;'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def own_runs(tmp_path_factory):
    """A study of one un-anchored run and a stranger."""
    runs, out = tmp_path_factory.mktemp("runs"), tmp_path_factory.mktemp("out")
    model = tiny_ngpt(n_layer=1)
    model.provenance["recipe"] = ah.Recipe.published("lam0").replace(epochs=2).describe()
    ah.ablate(model, ah.Subspace.axis(9, 32)).save(runs / "renamed.eqx")
    tiny_ngpt().save(runs / f"{HOSTILE}-s0.safetensors")
    return ah.run_study(None, out, runs=runs, quick=True, progress=False), out


@pytest.mark.slow
def test_the_command_gives_a_whole_self_contained_report(tmp_path):
    result = CliRunner().invoke(main, ["study", "--out", str(tmp_path)], catch_exceptions=False)
    results, page = json.loads((tmp_path / "results.json").read_text()), Page((tmp_path / "report.html").read_text())
    verdicts = results["verdicts"]
    assert {study: list(each) for study, each in verdicts.items()} == {
        "suppression": [f"H{n}" for n in range(1, 6)],
        "probes": ["H1", "H2"],
    }
    for each in (*verdicts["suppression"].values(), *verdicts["probes"].values()):
        assert each["verdict"] != "unscored"
        assert each["reason"] in page.text
        assert each["reason"] in result.stdout

    scores, lines = xr.load_dataset(tmp_path / "arrays/suppression-either-t100.nc"), ah.colors.probe_lines()
    is_right = scores.prediction.sel(edit="primary").values == lines.answer_tokens.numpy()
    assert verdicts["suppression"]["H1"]["figure"] == pytest.approx(is_right[:, lines.red].mean(), abs=1e-6)
    damage = (scores.response.sel(edit="clean") - scores.response).isel(line=lines.red).mean("line")
    depth = scores.depth_damage.sel(group="red")
    close(depth.sel(span="up to", slice=0), damage.sel(edit="embedding"))
    close(depth.sel(span="from", slice=0), damage.sel(edit="primary"))
    close(scores.site_damage.sel(group="red", slice=4, position=3), damage.sel(edit="last"))

    by_seed = [float(row["H1"].split()[0]) for row in results["tables"]["gates_by_seed"]]
    close(by_seed, is_right[:, lines.red].mean(1), 6e-4)
    tuned = results["tables"]["tuned_post_hoc"][0]
    assert f"the un-anchored runs' are {tuned['errors']['mean']:.3f}" in page.text.partition("Discussion")[2]

    assert [row["seed"] for row in results["tables"]["fallback_by_seed"]] == list(range(5))
    relearned = xr.load_dataset(tmp_path / "arrays/extension-fallback.nc").relearned.sel(start="ablated")
    assert f"red accuracy is {float(relearned[:, -1].mean()):.2f}, against" in page.text

    images, names = [attributes for tag, attributes in page.tags if tag == "img"], [tag for tag, _ in page.tags]
    assert all(each["alt"] and each["src"].startswith("data:image/png") for each in images)
    assert names.count("figure") == names.count("figcaption") > 0
    assert names.count("table") == len(results["tables"])
    assert not {"script", "link"} & set(names)


def test_what_is_missing_is_unscored_and_run_names_stay_text(own_runs):
    study, out = own_runs
    assert {each["verdict"] for verdicts in study.verdicts.values() for each in verdicts.values()} == {"unscored"}
    assert "no either-t100 runs" in study.verdicts["suppression"]["H1"]["reason"]
    page = Page((out / "report.html").read_text())
    assert HOSTILE in page.text
    assert "quick run" in page.text
    assert "renamed (epochs, ablated weights)" in page.text
    assert all("onerror" not in attributes for _, attributes in page.tags)
    assert Page(study._repr_html_()).tags[0][1]["srcdoc"] == study.html


def test_a_saved_study_reopens_whole(own_runs):
    study, out = own_runs
    reopened = ah.Study.open(out)
    assert (reopened.verdicts, reopened.tables) == (study.verdicts, study.tables)
    for name, arrays in study.arrays.items():
        xr.testing.assert_equal(reopened.arrays[name], arrays)


def test_an_earlier_studys_other_arrays_are_set_aside(own_runs, tmp_path):
    study, _ = own_runs
    study.save(tmp_path)
    arrays = {name: each for name, each in study.arrays.items() if name != "probes-lam0"}
    ah.Study(arrays, study.about | {"studies": ["suppression"]}).save(tmp_path)
    assert {path.stem for path in tmp_path.glob("arrays/*.nc")} == set(arrays)
    assert (tmp_path / "arrays/probes-lam0.nc.superseded").exists()


def test_a_full_disk_leaves_the_earlier_report_whole(own_runs, monkeypatch):
    study, out = own_runs
    before, synced = {path: path.read_bytes() for path in out.rglob("*.*")}, []

    def fill_up_at_the_last_file(_):
        synced.append(True)
        if len(synced) == len(before):
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fill_up_at_the_last_file)
    with refused("No space left"):
        ah.Study(study.arrays, study.about | {"quick": False}).save(out)
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


@pytest.mark.slow
@pytest.mark.thorough
def test_one_anchored_seed_is_scored_and_worker_processes_agree(tmp_path):
    for seed in range(2):
        tiny_ngpt(seed, n_layer=1).save(tmp_path / f"either-t100-s{seed}.eqx")
    alone = ah.run_study("suppression", tmp_path / "out", runs=tmp_path, quick=True)
    together = ah.run_study("suppression", runs=tmp_path, backend="loky", jobs=2)
    assert alone.verdicts["suppression"]["H1"]["verdict"] != "unscored"
    assert {row["reading"] for row in alone.tables["noise_floor_accuracy"]} == {"too few seeds"}
    close(*(each.arrays["suppression-either-t100"].response.sel(seed=0) for each in (alone, together)))


def test_unusable_runs_stop_the_study_before_it_starts(tmp_path):
    with refused("Name each file"):
        ah.run_study(runs=tmp_path)
    tiny_ngpt().save(tmp_path / "lam0-s0.eqx")
    with refused("not a folder"):
        ah.run_study(out=tmp_path / "lam0-s0.eqx/report")
    ah.NGPT.untrained(ah.Architecture(), ["a"]).save(tmp_path / "lam0-s1.eqx")
    with refused("lam0-s1 was not trained on the 216-color task"):
        ah.run_study(runs=tmp_path)
    tiny_ngpt().save(tmp_path / "lam0-s0.safetensors")
    with refused("same seed"):
        ah.run_study(runs=tmp_path)


def test_leak_r2_of_raw_rgb_is_the_published_floor():
    from anchor_hooks.colors.placement import nested_ridge_r2

    assert nested_ridge_r2(np.array(ah.colors.RGB), ah.colors.REDNESS) == pytest.approx(0.86, abs=0.01)


@pytest.mark.parametrize("name", ["results.json", "report.html", "arrays/probes-lam0.nc"])
def test_a_users_own_file_in_the_folder_is_refused_before_any_work(own_runs, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    with refused(f"{name} is not from an earlier study"):
        ah.run_study(out=tmp_path, runs=tmp_path / "runs that are never looked for")
    with refused("left as it is"):
        own_runs[0].save(tmp_path)
    assert [path.read_text() for path in tmp_path.rglob("*.*")] == ['{"mine": 1}']


def test_a_users_own_report_beside_an_earlier_study_is_kept(own_runs, tmp_path):
    own_runs[0].save(tmp_path)
    (tmp_path / "report.html").write_text("<p>mine")
    with refused("report.html is not from an earlier study"):
        own_runs[0].save(tmp_path)


def test_seeds_of_any_size_are_saved(tmp_path):
    seeds = [3141592653, 2**63 - 1]
    for seed in seeds:
        tiny_ngpt(seed, n_layer=1).save(tmp_path / f"lam0-s{seed}.safetensors")
    ah.run_study("probes", tmp_path / "out", runs=tmp_path, progress=False)
    assert ah.Study.open(tmp_path / "out").arrays["probes-lam0"].seed.values.tolist() == seeds
