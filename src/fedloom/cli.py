"""The command line. Heavy imports wait until a command needs them."""

import atexit
import gc
import logging
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedloom.errors import FedloomError, ReportedElsewhere, missing_extra
from fedloom.mpi_launch import mpi_place
from fedloom.version import __version__

if TYPE_CHECKING:
    from fedloom.vertical.meeting import Answer, Purpose

_ALLOCATIONS_BETWEEN_COLLECTIONS = 20_000

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

Job = Annotated[Path, typer.Argument(help="A TOML job file.")]
Out = Annotated[Path, typer.Option("--out", metavar="DIR", help="The folder to write.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Replace a key of the job, as in train.lr=0.1.")
]
Sites = Annotated[list[str], typer.Argument(metavar="SITE...", help="The sites' names.")]
Keys = Annotated[Path, typer.Option("--keys", metavar="DIR", help="The server's key folder.")]
Finished = Annotated[Path, typer.Argument(metavar="DIR", help="A run folder, or its model/ folder.")]
Rows = Annotated[list[str], typer.Argument(metavar="DATA...", help="Files, folders or patterns; or PARTY=FILE.")]
Yes = Annotated[bool, typer.Option("--yes", help="Accept what will leave this site without being asked.")]
Dial = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Dial this, not the invite's.")]
Proxy = Annotated[str | None, typer.Option(metavar="URL", help="Default: HTTPS_PROXY.")]
Wait = Annotated[float | None, typer.Option(min=0, metavar="SECONDS", help="For the server. Default: 300.")]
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
    print(*findings, sep="\n")


@app.command()
def run(job: Job, out: Out, overrides: Overrides = None) -> None:
    """Train. The same command again resumes; a larger `rounds` continues."""
    from fedloom import api, terminal

    summary = api.run(job, out=out, overrides=_parsed(overrides)).summary
    if "parties" in summary or summary["runtime"]["name"] != "mpi" or mpi_place()[0] == 0:
        terminal.show_run(summary, out)


@app.command()
def align(
    data: Annotated[list[str], typer.Argument(metavar="JOB | FILE...", help="A job with parties, or their files.")],
    out: Out,
    id: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of ids.")] = None,
    overrides: Overrides = None,
) -> None:
    """Find the ids that all parties have, by private set intersection."""
    from fedloom import api, terminal
    from fedloom.workflows.aligning import job_of

    changes = _parsed(overrides) | {"algorithm": "align"} | ({"data.id": id} if id else {})
    terminal.show_run(api.run(job_of(data), out=out, overrides=changes).summary, out)


@app.command()
def invite(
    job: Job,
    sites: Sites,
    keys: Keys,
    host: Annotated[str | None, typer.Option(help="The name or address that sites dial.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: as before, or 8443.")] = None,
    days: Annotated[float, typer.Option(metavar="N", help="How long the invites can be used.")] = 7,
    overrides: Overrides = None,
) -> None:
    """Make the server's keys, and an invite for each site."""
    with missing_extra("deploy", "Inviting"):
        from fedloom.deploy.server import organising
    from fedloom import terminal
    from fedloom.job.loading import load_job, naming_job
    from fedloom.launch import plan_parties

    with naming_job(job):
        if (loaded := load_job(job, _parsed(overrides))).job.parties is None:
            invites = organising.invite(loaded, sites, host, port, keys, days)
        else:
            plan = plan_parties(loaded)
            from fedloom.deploy.parties import serving

            invites = serving.invite(plan, sites, host, port, keys, days)
    terminal.show_invites(invites, job, keys)


@app.command()
def revoke(sites: Sites, keys: Keys) -> None:
    """Shut sites out, even of a run that is under way."""
    with missing_extra("deploy", "Revoking"):
        from fedloom.deploy.server.keys import KeyFolder

    KeyFolder(keys).revoke(sites)
    print(f"Revoked {', '.join(sites)}. A new invite lets a site in again.")


@app.command()
def serve(
    job: Job,
    keys: Keys,
    out: Out,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Default: the invites' port.")] = None,
    meet: Annotated[bool, typer.Option("--meet", help="Let a finished run's parties predict or evaluate.")] = False,
    overrides: Overrides = None,
) -> None:
    """Run a job with the invited sites. The same command again resumes."""
    with missing_extra("deploy", "Serving"):
        from fedloom.deploy.server import organising
    from fedloom import terminal
    from fedloom.job.loading import load_job, naming_job
    from fedloom.launch import plan_parties
    from fedloom.progress import Display

    with naming_job(job), Display(shown=True) as display:
        if (loaded := load_job(job, _parsed(overrides))).job.parties is not None:
            plan = plan_parties(loaded)
            from fedloom.deploy.parties import serving

            summary = serving.serve(plan, keys, out, listen, display, meet)
        elif meet:
            raise FedloomError("--meet is for a job with [parties]. Here each site has the whole model.")
        else:
            summary = organising.serve(loaded, keys, out, listen, display).summary
    if not meet:
        terminal.show_run(summary, out)


@app.command()
def join(
    invite: Annotated[Path, typer.Argument(help="The file that the organiser sent.")],
    data: Annotated[list[str], typer.Option(metavar="PATH", help="This site's rows: a file, folder or pattern.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write.")] = None,
    test: Annotated[list[str] | None, typer.Option(metavar="PATH", help="This site's rows to score on.")] = None,
    yes: Yes = False,
    check: Annotated[bool, typer.Option("--check", help="Only check the rows, without connecting.")] = False,
    column: Annotated[list[str] | None, typer.Option(metavar="YOURS=THEIRS", help="Rename a column.")] = None,
    label: Annotated[list[str] | None, typer.Option(metavar="YOURS=THEIRS", help="Rename a class.")] = None,
    code: Annotated[list[Path] | None, typer.Option(metavar="FILE.py", help="Your copy of custom code.")] = None,
    keys: Annotated[Path | None, typer.Option(metavar="DIR", help="Holds this site's key. Default: in --out.")] = None,
    server: Dial = None,
    proxy: Proxy = None,
    wait: Wait = None,
    budget: Annotated[
        float | None, typer.Option(min=0, metavar="EPSILON", help="For these rows over all runs. Default: the job's.")
    ] = None,
    overrides: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="As in data.sheet=2023.")
    ] = None,
) -> None:
    """Take part with this site's rows, after seeing what will leave it. The same command again rejoins."""
    with missing_extra("deploy", "Joining"):
        from fedloom.deploy.invite import Invite
        from fedloom.deploy.site import joining
    from fedloom import terminal
    from fedloom.deploy.site.own_names import OwnNames, parse_pairs
    from fedloom.progress import Display

    names = OwnNames(parse_pairs("--column", column), parse_pairs("--label", label))
    options = joining.SiteOptions(
        data, test or [], names, code or [], _parsed(overrides), keys, server, proxy, wait, budget
    )
    own = Invite.read(invite)
    side = _party_side() if "parties" in own.terms.job else joining
    if check:
        print(side.check(own, options))
        return
    if out is None:
        raise FedloomError("--out is missing. Name a folder for this site's key, log and model, or pass --check.")
    with Display(shown=True, title="Training alone, for this site's report.") as display:
        summary = side.join(own, options, out, display, None if yes else terminal.confirm)
    (terminal.show_run if "parties" in summary else terminal.show_site)(summary, out)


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
    yes: Yes = False,
    server: Dial = None,
    proxy: Proxy = None,
    wait: Wait = None,
    overrides: Overrides = None,
) -> None:
    """Score a finished model on labelled rows."""
    from fedloom import terminal

    loaded = _load(folder, model, trust_code, overrides)
    if not hasattr(loaded, "parties"):
        terminal.show_evaluation(loaded.evaluate(data), as_json)
    elif result := _consult(loaded, folder, "evaluate", data, yes, server, proxy, wait).evaluation:
        terminal.show_evaluation(result, as_json)


@app.command()
def predict(
    folder: Finished,
    data: Rows,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="A .csv, .jsonl or .parquet file.")] = None,
    model: OwnModel = None,
    trust_code: TrustCode = False,
    yes: Yes = False,
    server: Dial = None,
    proxy: Proxy = None,
    wait: Wait = None,
    overrides: Overrides = None,
) -> None:
    """Write a finished model's prediction for each row."""
    from fedloom.workflows.predictions import write_predictions

    loaded = _load(folder, model, trust_code, overrides)
    if not hasattr(loaded, "parties"):
        print(f"Wrote {write_predictions(loaded, data, out):,} predictions to {out}.")
    elif (answer := _consult(loaded, folder, "predict", data, yes, server, proxy, wait, out)).columns:
        lacking = len(answer.columns["prediction"]) - answer.shared
        empty = f" {lacking:,} more rows have none, since another party lacks their ids." * bool(lacking)
        print(f"Wrote {answer.shared:,} predictions to {out}.{empty}")


@app.command()
def audit(
    folder: Finished,
    members: Annotated[str, typer.Argument(help="Rows that the model was trained on.")],
    others: Annotated[str, typer.Argument(help="Rows of the same kind that it was not.")],
    model: OwnModel = None,
    trust_code: TrustCode = False,
    overrides: Overrides = None,
) -> None:
    """Measure how well a finished model's loss tells its training rows from others."""
    from fedloom import terminal
    from fedloom.workflows.auditing import audit_model

    terminal.show_audit(audit_model(_load(folder, model, trust_code, overrides), members, others))


def _parsed(overrides: list[str] | None) -> dict[str, Any]:
    from fedloom.job.loading import parse_override

    return dict(map(parse_override, overrides or []))


def _load(folder: Path, model: str | None, trust_code: bool, overrides: list[str] | None) -> Any:
    from fedloom import plugins
    from fedloom.api import load

    return load(
        folder, model=plugins.load(model) if model else None, trust_code=trust_code, overrides=_parsed(overrides)
    )


def _party_side() -> Any:
    with missing_extra("vertical", "Joining as a party"):
        from fedloom.deploy.parties import joining
    return joining


def _consult(
    model: Any,
    folder: Path,
    purpose: Purpose,
    data: list[str],
    yes: bool,
    server: str | None,
    proxy: str | None,
    wait: float | None,
    out: Path | None = None,
) -> Answer:
    from fedloom import terminal
    from fedloom.deploy.site.joining import SiteOptions
    from fedloom.workflows.meetings import consult

    options = SiteOptions(data, server=server, proxy=proxy, wait=wait)
    answer = consult(model, folder, purpose, options, None if yes else terminal.confirm, out)
    if not (answer.columns or answer.evaluation):
        print(f"Took part with {answer.shared:,} shared rows. {model.parties[0]} has the result.")
    return answer


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()  # a command may read one file several times

    def emit(self, record: logging.LogRecord) -> None:
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            print(f"Warning: {message}", file=sys.stderr)  # looked up now: the progress bar redirects it


def main() -> None:
    # Collecting among torch's modules, as they load and again at the end, would take a fifth of a short command.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    logging.getLogger("fedloom").addHandler(_Warnings())
    try:
        app()
    except ReportedElsewhere:
        sys.exit(1)
    except (FedloomError, OSError, MemoryError) as error:
        if os.environ.get("FEDLOOM_TRACEBACK"):
            raise
        sys.stderr.write(f"Error: {str(error) or 'out of memory.'}\n")  # in one piece: MPI ranks share the stream
        sys.exit(1)
    except SystemExit as stop:
        if stop.code == 130:
            print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise
