"""The command line. Heavy imports wait until a command needs them."""

import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedloom.errors import FedloomError
from fedloom.version import __version__

if TYPE_CHECKING:
    from fedloom.api import Result

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="The run folder.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Replace a key of the job, as in train.lr=0.1.")
]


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
def run(job: Annotated[Path, typer.Argument(help="A TOML job file.")], out: Out, overrides: Overrides = None) -> None:
    """Train. The same command again resumes; a larger `rounds` continues."""
    from fedloom import api
    from fedloom.job.loading import parse_override

    _conclude(api.run(job, out=out, overrides=dict(map(parse_override, overrides or []))), out)


@app.command()
def demo(out: Out = Path("runs/demo")) -> None:
    """Train on handwritten digits split among 12 clients, offline."""
    from fedloom.demo import run_demo

    _conclude(run_demo(out), out)


def _conclude(result: "Result", out: Path) -> None:
    from fedloom.progress import scores_text

    summary = result.summary
    why = {"target": " (target reached)", "plateau": " (no further gain)"}.get(summary["stopped"], "")
    kept = f" Kept the model of round {summary['best_round']}." if "best_round" in summary else ""
    print(f"Finished {summary['rounds']} rounds in {summary['seconds']:.1f} s{why}.{kept}")
    if summary["test"]:
        print(f"Test: {scores_text(summary['test'])}")
    print(f"Model: {out / 'model'}\nReport: {out / 'report.html'}")


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"Warning: {record.getMessage()}", file=sys.stderr)  # looked up now: the progress bar redirects it


def main() -> None:
    logging.getLogger("fedloom").addHandler(_Warnings(logging.WARNING))
    try:
        app()
    except (FedloomError, OSError, MemoryError) as error:
        if os.environ.get("FEDLOOM_TRACEBACK"):
            raise
        sys.exit(f"Error: {error or 'out of memory.'}")
    except SystemExit as stop:
        if stop.code == 130:
            print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise
