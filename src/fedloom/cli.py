"""The command line. Heavy imports wait until a command needs them."""

import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedloom.errors import FedloomError
from fedloom.version import __version__

if TYPE_CHECKING:
    from fedloom.tasks.predictor import Predictor

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Job = Annotated[Path, typer.Argument(help="A TOML job file.")]
Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder to write.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Replace a key of the job, as in train.lr=0.1.")
]
Finished = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or its model/ folder.")]
Rows = Annotated[list[str], typer.Argument(metavar="DATA...", help="Files, folders or patterns.")]
OwnModel = Annotated[str | None, typer.Option(metavar="FILE.py:FUNCTION", help="The model's code, if DIR lacks it.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Run the network.py of a model trained elsewhere.")]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fedloom {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train one model across owners who cannot pool their data."""


@app.command()
def demo(out: Out = Path("runs/demo")) -> None:
    """Train on handwritten digits split among 12 clients, offline."""
    from fedloom import terminal
    from fedloom.workflows.demo import run_demo

    terminal.show_run(run_demo(out).summary, out)


@app.command()
def init(
    data: Rows,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The job file to write.")] = Path("job.toml"),
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column to predict.")] = None,
    overrides: Overrides = None,
) -> None:
    """Look at your data and write a job for it."""
    from fedloom.workflows.init import write_job

    findings = write_job(data, _parsed(overrides) | ({"data.label": label} if label else {}), out)
    print(*findings, f"Wrote {out}. Next: fedloom compare {out} --out runs/compare", sep="\n")


@app.command()
def run(job: Job, out: Out, overrides: Overrides = None) -> None:
    """Train. The same command again resumes; a larger `rounds` continues."""
    from fedloom import api, terminal

    terminal.show_run(api.run(job, out=out, overrides=_parsed(overrides)).summary, out)


@app.command()
def compare(
    job: Job,
    out: Out,
    algorithms: Annotated[
        str | None,
        typer.Option(metavar="A,B", help="Algorithms or entries. Default: the job's, local and centralized."),
    ] = None,
    seeds: Annotated[int, typer.Option(metavar="N", help="Runs of each entry.")] = 1,
    sweep: Annotated[list[str] | None, typer.Option(metavar="KEY=V1,V2", help="Repeat for each value.")] = None,
    overrides: Overrides = None,
) -> None:
    """Run several algorithms on one split. The same command again resumes."""
    from fedloom import terminal
    from fedloom.workflows import compare as workflow
    from fedloom.workflows.entries import parse_sweep

    names = None if algorithms is None else [name.strip() for name in algorithms.split(",") if name.strip()]
    values = dict(map(parse_sweep, sweep or []))
    comparison = workflow.compare(
        job, out=out, algorithms=names, seeds=seeds, sweep=values, overrides=_parsed(overrides)
    )
    terminal.show_comparison(comparison, out)
    if not any(row.summaries for row in comparison.rows):
        raise FedloomError("Every run diverged. Lower train.lr.")


@app.command()
def partition(job: Job, out: Out, overrides: Overrides = None) -> None:
    """Write one data file for each client, and a plot of the split."""
    from fedloom.workflows.partition import write_partition

    division = write_partition(job, _parsed(overrides), out)
    print(f"Wrote {len(division.population):,} clients to {out / 'clients'}.")
    print(f"Plot: {out / 'split.html'}\nA job that reads them: {out / 'job.toml'}")


@app.command()
def evaluate(
    folder: Finished,
    data: Rows,
    as_json: Annotated[bool, typer.Option("--json", help="Print everything as JSON.")] = False,
    model: OwnModel = None,
    trust_code: TrustCode = False,
    overrides: Overrides = None,
) -> None:
    """Score a finished model on labelled rows."""
    from fedloom import terminal

    terminal.show_evaluation(_load(folder, model, trust_code, overrides).evaluate(data), as_json)


@app.command()
def predict(
    folder: Finished,
    data: Rows,
    out: Annotated[Path, typer.Option(metavar="FILE", help="A .csv, .jsonl or .parquet file.")],
    model: OwnModel = None,
    trust_code: TrustCode = False,
    overrides: Overrides = None,
) -> None:
    """Write a finished model's prediction for each row."""
    from fedloom.workflows.predictions import write_predictions

    count = write_predictions(_load(folder, model, trust_code, overrides), data, out)
    print(f"Wrote {count:,} predictions to {out}.")


def _parsed(overrides: list[str] | None) -> dict[str, Any]:
    from fedloom.job.loading import parse_override

    return dict(map(parse_override, overrides or []))


def _load(folder: Path, model: str | None, trust_code: bool, overrides: list[str] | None) -> "Predictor":
    from fedloom import plugins
    from fedloom.runs.export import load

    return load(
        folder, model=plugins.load(model) if model else None, trust_code=trust_code, overrides=_parsed(overrides)
    )


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()  # a command may read one file several times

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            print(f"Warning: {message}", file=sys.stderr)  # looked up now: the progress bar redirects it


def main() -> None:
    logging.getLogger("fedloom").addHandler(_Warnings())
    try:
        app()
    except (FedloomError, OSError, MemoryError) as error:
        if os.environ.get("FEDLOOM_TRACEBACK"):
            raise
        sys.exit(f"Error: {str(error) or 'out of memory.'}")
    except SystemExit as stop:
        if stop.code == 130:
            print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise
