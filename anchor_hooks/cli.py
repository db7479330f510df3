"""The `anchor-hooks` command: a thin shell over the Python calls."""

import io
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict

import click

import anchor_hooks as ah
from anchor_adapters.errors import AnchorHooksError
lazy from anchor_hooks.colors.studies import scorecard


class _Workers(TypedDict):
    jobs: int | None
    backend: str | None


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except AnchorHooksError as error:
            raise click.ClickException(str(error)) from error


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="anchor-hooks")
def main() -> None:
    """Remove an anchored concept from a transformer, and measure what that did."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # Windows would redirect in a code page that lacks → and −


def _job_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--quiet", is_flag=True, help="Show no progress."),
        click.option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster with this scheduler."),
        click.option("--backend", metavar="NAME", help="A joblib backend, such as loky or dask."),
        click.option("--jobs", type=click.IntRange(1), metavar="N", help="How many runs at a time."),
    ):
        command = option(command)
    return command


@main.command()
@click.argument("which", required=False, type=click.Choice(["suppression", "probes"]))
@click.option("--out", required=True, metavar="DIR", help="Where report.html, results.json and the arrays go.")
@click.option("--runs", metavar="LOCATION", help="A folder or store of your own runs, in place of the bundled ones.")
@click.option("--quick", is_flag=True, help="Use one seed of each condition.")
@_job_options
def study(which: str | None, out: str, runs: str | None, quick: bool, quiet: bool, **cluster: Any) -> None:
    """Run both studies, or one, and write the report."""
    with _workers(**cluster) as workers:
        click.echo(repr(ah.run_study(which, out, runs=runs, quick=quick, progress=not quiet, **workers)))
    click.echo(f"\nReport: {click.format_filename(Path(out) / 'report.html')}")


@main.command()
@click.argument("source", metavar="FILE")
@click.option("--seed", type=int, help="Which run, where FILE holds several.")
@click.option("--condition", help="Which condition, where FILE holds several.")
@click.option("--json", "as_json", is_flag=True, help="Print every statistic as JSON.")
@click.option("--posthoc", is_flag=True, help="Add both tiers of fitted directions.")
@click.option("--probes", is_flag=True, help="Add the probe map.")
def score(source: str, seed: int | None, condition: str | None, as_json: bool, posthoc: bool, probes: bool) -> None:
    """Score a checkpoint, clean and under nine interventions.

    FILE is an .eqx or .safetensors file, a folder, a store, or a bundled condition.
    """
    scores = ah.score(ah.load(source, seed, condition=condition).float(), posthoc=posthoc, probes=probes)
    click.echo(json.dumps(scorecard.as_json(scores), allow_nan=False) if as_json else scorecard.as_text(scores))


@main.command()
@click.option("--condition", multiple=True, default=["either-t100"], show_default=True, help="Repeat for several.")
@click.option("--seed", multiple=True, type=int, default=[0], show_default=True, help="Repeat for several.")
@click.option("--epochs", type=int, default=100, show_default=True, help="The schedules scale with this.")
@click.option("--out", required=True, metavar="DIR", help="Where runs are saved, and resumed from.")
@click.option("--device", help="By default a GPU, if there is one.")
@click.option("--compile/--no-compile", default=None, help="By default, runs of 50 epochs or more are compiled.")
@_job_options
def train(
    condition: tuple[str, ...],
    seed: tuple[int, ...],
    epochs: int,
    out: str,
    device: str | None,
    compile: bool | None,
    quiet: bool,
    **cluster: Any,
) -> None:
    """Train published conditions. Run it again to resume."""
    runs = [(ah.Recipe.published(name).replace(epochs=epochs), each) for name in condition for each in seed]
    with _workers(**cluster) as workers:
        models = ah.train_many(runs, out, device=device, compile=compile, progress=not quiet, **workers)
    for name, model in models.items():
        placed = ah.colors.placement(model)
        path = click.format_filename(Path(out) / f"{name}.safetensors")
        click.echo(f"{path}: held-out accuracy {placed.held_out_accuracy:.3f}, margin {placed.margin:.3f}")


@contextmanager
def _workers(jobs: int | None, backend: str | None, scheduler: str | None) -> Iterator[_Workers]:
    if backend != "dask" and scheduler is None:
        yield {"jobs": jobs, "backend": backend}
        return
    try:
        from dask.distributed import Client

        client = (
            Client(scheduler) if scheduler else Client(n_workers=jobs, threads_per_worker=1, dashboard_address=None)
        )
    except (ImportError, OSError, ValueError) as error:
        raise AnchorHooksError(f"Can't start Dask, which comes with the extra anchor-hooks[dask]: {error}") from error
    with client:
        yield {"jobs": jobs, "backend": "dask"}
