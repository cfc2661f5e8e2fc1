"""The `sweep` command. Each command imports what it needs, so that help and queries never wait for torch or Ray."""

import gc
import math
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

import sweep
from sweep.cli.evaluate import evaluate
from sweep.driver.options import PATIENCE_SECONDS, WorkerOptions
from sweep.errors import InputError
from sweep.kernels.errors import CannotRun
from sweep.settings import fraction
from sweep.versions import version_of

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130

app = typer.Typer(
    help="Sweep adversarial attacks and defenses over image classifiers. Try: sweep run demo",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Jobs = Annotated[list[str], typer.Argument(metavar="JOB...", help="TOML files, or the names of bundled jobs.")]
Out = Annotated[
    str | None, typer.Option(metavar="DIR", help="The store: a folder or s3://bucket/prefix. Default: runs/<job name>.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key, as in images.count=10 or attacks.bim.steps=20."),
]
Dir = Annotated[str, typer.Argument(metavar="DIR", help="A store made by `sweep run`.")]
OnlyJob = Annotated[str | None, typer.Option("--job", metavar="NAME", help="Only this job's cells.")]


def _distance(text: str) -> float:
    if not 0 < (value := fraction(text)) < math.inf:
        raise InputError(f"a distance must be above 0, not {text!r}")
    return value


def _threshold_option(norm: str, default: str) -> Any:
    return typer.Option(parser=_distance, metavar="X", help=f"Count successes within this {norm}. Default: {default}.")


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"advsweep {version_of('advsweep') or '(not installed)'}")
        raise typer.Exit


app.command()(evaluate)


@app.command()
def run(
    jobs: Jobs,
    out: Out = None,
    overrides: Overrides = None,
    address: Annotated[str | None, typer.Option(metavar="RAY", help="Join this Ray cluster.")] = None,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Default: one per GPU, or per core. 0 works without Ray.")
    ] = None,
    device: Annotated[
        Literal["gpu", "cpu"] | None, typer.Option(help="Default: GPUs, if there are any at the start.")
    ] = None,
    patience: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long to wait for a first worker, or for one to answer.")
    ] = PATIENCE_SECONDS,
) -> None:
    """Run jobs. Running one again resumes it."""
    from sweep.cli.jobs import run_jobs

    if not run_jobs(jobs, out, overrides or [], WorkerOptions(address, workers, device, patience)):
        raise typer.Exit(FAILED)


@app.command()
def plan(
    jobs: Jobs,
    out: Out = None,
    overrides: Overrides = None,
    estimate: Annotated[bool, typer.Option("--estimate", help="Time each model, and give hours and disk.")] = False,
) -> None:
    """Show the cells done and to do, why they are new, and a bound on queries. Runs no attack."""
    from sweep.cli.jobs import plan_jobs

    plan_jobs(jobs, out, overrides or [], with_estimate=estimate)


@app.command()
def status(store: Dir) -> None:
    """Show each job's progress and errors."""
    from sweep.cli.status import status_text
    from sweep.store.reader import Store

    print(status_text(Store(store)))


@app.command()
def query(
    store: Dir,
    sql: Annotated[str, typer.Argument(metavar="SQL", help="For example: SELECT * FROM results LIMIT 5")],
    format: Literal["table", "csv", "json"] = "table",
    job: OnlyJob = None,
) -> None:
    """Run SQL on results, traces, errors, models, a probe by name, and more: \"SHOW TABLES\" lists them."""
    from sweep.analyses.formats import to_csv
    from sweep.store.reader import Store
    from sweep.terminal import table

    rows = Store(store, job).query(sql)
    if format == "csv":
        sys.stdout.write(to_csv(rows))
    else:
        print(rows.write_json() if format == "json" else table(rows.columns, rows.iter_rows()))


@app.command()
def report(
    store: Dir,
    job: OnlyJob = None,
    to: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Default: DIR/report, or with --job DIR/report/jobs/NAME.")
    ] = None,
    l2: Annotated[float | None, _threshold_option("L2", "the largest eps, or 0.5 at 32 px and 5 at 224")] = None,
    linf: Annotated[float | None, _threshold_option("L∞", "the largest eps, or 8/255")] = None,
    paper: Annotated[list[int] | None, typer.Option(metavar="1|2", help="Add that paper's claims and figures.")] = None,
) -> None:
    """Write index.html, with every table and figure as a file beside it."""
    print(sweep.report(store, to, job=job, paper=paper or (), l2=l2, linf=linf))


@app.command()
def merge(
    sources: Annotated[list[str], typer.Argument(metavar="DIR...", help="Stores, which are only read.")],
    into: Annotated[str, typer.Option(metavar="DIR", help="The store to add to. It is made if it does not exist.")],
) -> None:
    """Unite stores by their cells' ids. If it is interrupted, the same command finishes it."""
    from sweep.terminal import printable

    for merged in sweep.merge(*sources, into=into):
        print(*map(printable, str(merged).split("\n")), sep="\n")


@app.command()
def export(
    store: Dir,
    to: Annotated[Path, typer.Option(metavar="FOLDER", help="Where to write.")],
    where: Annotated[
        str | None, typer.Option(metavar="SQL", help="A condition on results, as in \"success AND defense = 'none'\".")
    ] = None,
    weights: Annotated[bool, typer.Option("--weights", help="Write the trained models' weights instead.")] = False,
    job: OnlyJob = None,
) -> None:
    """Write adversarial images as FOLDER/<attack_id>.png, with their labels in exported.csv."""
    from sweep.store.export import export_images, export_weights
    from sweep.store.reader import Store

    if weights and where:
        raise InputError("--where chooses images, and --weights writes none")
    if weights:
        print("\n".join(map(str, export_weights(Store(store, job), to))) or "No job of this store trains a model")
    else:
        print(f"{export_images(Store(store, job), to, where):,} images written to {to}")


@app.command()
def prune(
    store: Dir,
    yes: Annotated[bool, typer.Option("--yes", help="Drop them, for good.")] = False,
    unasked: Annotated[bool, typer.Option("--unasked", help="Also drop work that no job asks for now.")] = False,
    forget: Annotated[
        list[str] | None, typer.Option(metavar="JOB", help="Give up a job, so that it asks for nothing.")
    ] = None,
) -> None:
    """Name the rows that newer ones have replaced; with --yes, drop them."""
    from sweep.cli.prune import prune_text
    from sweep.store import pruning

    found = (pruning.prune if yes else pruning.find_unasked)(store, everything=unasked, forget=forget or [])
    print(prune_text(found, is_done=yes, forget=forget or []))


@app.command("list")
def list_everything(
    what: Annotated[
        str | None, typer.Argument(metavar="[NAME]", help="A name, or models, attacks, defenses, probes, jobs or keys.")
    ] = None,
) -> None:
    """List models, attacks, defenses, probes and bundled jobs, with every setting."""
    from sweep.cli.catalogue import catalogue_text

    print(catalogue_text(what))


def main() -> None:
    # A terminal that lacks a character in some name must not cost the output.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="sweep")
    except (InputError, CannotRun, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(FAILED if isinstance(error, OSError) else BAD_INPUT)
    finally:
        # Without this, the interpreter spends a second collecting torch's objects on its way out.
        gc.freeze()
