"""Running the studies over many checkpoints."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from operator import attrgetter

import xarray as xr

import anchor_hooks as ah
from anchor_adapters.errors import brief
from anchor_adapters.io.files import PathLike
from anchor_adapters.ngpt.formats import Checkpoint
from anchor_adapters.ngpt.runs import Run, as_published
from anchor_hooks.colors.studies import arms, fallback_scoring
from anchor_hooks.colors.studies.published import ANCHORED, CONDITIONS, CONTROL, FALLBACK
from anchor_hooks.colors.studies.report import Study
from anchor_hooks.colors.studies.results_folder import STUDIES, check_out_folder
from anchor_hooks.colors.studies.scoring import Scorer
from anchor_hooks.parallel import backend_named, job_count, run_jobs


def run_study(
    which: str | None = None,
    out: PathLike | None = None,
    *,
    runs: PathLike | None = None,
    quick: bool = False,
    jobs: int | None = None,
    backend: str | None = None,
    progress: bool = True,
) -> Study:
    """Carry out the published studies.

    A folder in which one of the study's files is not an earlier study's is refused before any work. An earlier report
    is replaced only once all the new files are written. Its arrays that the new study doesn't have are renamed to
    `.nc.superseded`.

    A verdict that lacks a condition or seeds is `unscored`, with the reason: the probe study's H1 needs all four
    conditions, and its H2 three seeds of `lam0` and two of `either-t100`.

    Args:
        which: "suppression", which comes with our fallback extension, or "probes". By default, both.
        out: A folder to save the report in.
        runs: A folder or a store of checkpoints named `<condition>-s<seed>`. By default, the bundled ones.
        quick: Whether to take only one seed of each condition.
        jobs: How many runs to score at a time. They are scored in this process unless this or a joblib backend says
            otherwise.
        backend: A joblib backend, such as "loky" or "dask". By default, the active one.
        progress: Whether to show a progress bar.
    """
    if which is not None and which not in STUDIES:
        raise ah.AnchorHooksError(f"There is no study {brief(which)}. Choose {' or '.join(STUDIES)}, or leave it out.")
    studies = STUDIES if which is None else (which,)
    if out is not None:
        check_out_folder(out)
    conditions = [
        *(CONDITIONS if "probes" in studies else (CONTROL, ANCHORED)),
        *[FALLBACK] * ("suppression" in studies),
    ]
    chosen, skipped = _choose(runs, conditions, quick)
    checkpoints = _read(chosen)
    with backend_named(backend):
        workers = job_count(jobs, len(chosen), all_cores=backend is not None)
        arguments = [(checkpoint, run.condition, studies) for run, checkpoint in zip(chosen, checkpoints, strict=True)]
        measured = list(run_jobs(_measure, arguments, workers, "Scoring", progress))

    by_name: dict[str, list[xr.Dataset]] = {}
    for run, parts in zip(chosen, measured, strict=True):
        for part, dataset in parts.items():
            by_name.setdefault(f"{part}-{run.condition}", []).append(dataset.expand_dims(seed=[run.seed]))
    about = {
        "studies": list(studies),
        "quick": quick,
        "bundled": runs is None,
        "runs": {name: [run.name for run in chosen if run.condition == name] for name in (*CONDITIONS, FALLBACK)},
        "skipped": skipped,
        "departures": {
            run.name: found for run, each in zip(chosen, checkpoints, strict=True) if (found := _departures(run, each))
        },
    }
    study = Study({name: xr.concat(parts, "seed", join="exact") for name, parts in by_name.items()}, about)
    if out is not None:
        study.save(out)
    return study


def _measure(checkpoint: Checkpoint, condition: str, studies: Sequence[str]) -> dict[str, xr.Dataset]:
    model = ah.NGPT(checkpoint)
    if condition == FALLBACK:
        return {"extension": fallback_scoring.measure(model)}
    run = Scorer(model)
    placement = ah.colors.placement(model)
    parts = {}
    if "suppression" in studies and condition == ANCHORED:
        parts["suppression"] = run.interventions(arms.anchored_arms(run.red)).assign(run.depth_and_site_maps())
    if "suppression" in studies and condition == CONTROL:
        scores = run.interventions({"primary": ah.Project(run.red)} | run.fitted_tiers())
        parts["suppression"] = scores.assign(run.fair_baselines())
    if "probes" in studies:
        parts["probes"] = run.probes()
    parts = {name: part.assign(color_alignment=placement.alignment) for name, part in parts.items()}
    return parts | {"placement": placement}


def _choose(source: PathLike | None, conditions: Collection[str], quick: bool) -> tuple[list[Run], list[str]]:
    """The runs to score, by condition and seed, and the names of those that belong to no condition."""
    found = [run if run.condition else _named_by_provenance(run) for run in as_published(ah.find_runs(source))]
    chosen = []
    for condition in conditions:
        by_seed: dict[int | None, Run] = {}
        for run in (run for run in found if run.condition == condition):
            if (twin := by_seed.setdefault(run.seed, run)) is not run:
                raise ah.AnchorHooksError(f"{twin.location} and {run.location} are the same seed. Move one away.")
        in_order = sorted(by_seed.values(), key=attrgetter("seed"))
        chosen += in_order[:1] if quick else in_order
    if not chosen:
        raise ah.AnchorHooksError(
            f"{source} holds no run of {', '.join(conditions)}. Name each file <condition>-s<seed>, as in "
            f"{ANCHORED}-s0.eqx. Found: {brief([run.name for run in found])}."
        )
    return chosen, [run.name for run in found if run.condition not in (*CONDITIONS, FALLBACK)]


def _named_by_provenance(run: Run) -> Run:
    """A file from our trainer knows its condition and seed, whatever it has been renamed to."""
    provenance = run.checkpoint().provenance
    if "recipe" not in provenance:
        return run
    return replace(run, condition=provenance["recipe"]["name"], seed=provenance["seed"])


def _departures(run: Run, checkpoint: Checkpoint) -> list[str]:
    """The settings in which a run from our trainer differs from the condition that it is named for."""
    published = ah.Recipe.published(str(run.condition)).describe()
    recipe = checkpoint.provenance.get("recipe", {})
    if recipe:  # a recipe without a fallback doesn't mention one
        published, recipe = ({"fallback": None} | each for each in (published, recipe))
    differing = [name for name in published if name != "name" and recipe.get(name, published[name]) != published[name]]
    return differing + ["ablated weights"] * ("ablated" in checkpoint.provenance)


def _read(runs: list[Run]) -> list[Checkpoint]:
    """All of them now, so that a bad file stops the study before it starts."""
    models = [run.load() for run in runs]
    for model in models:
        ah.colors.check_vocabulary(model)
        if model.cfg.n_layers != models[0].cfg.n_layers:
            names = f"{models[0].cfg.model_name} and {model.cfg.model_name}"
            raise ah.AnchorHooksError(f"{names} differ in depth, so their slices can't be compared. Study them apart.")
    return [model.float().checkpoint() for model in models]
