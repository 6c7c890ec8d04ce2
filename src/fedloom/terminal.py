"""What commands print when they finish."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fedloom.progress import scores_text
from fedloom.runs.folder import MEASURES, as_json

if TYPE_CHECKING:
    from fedloom.deploy.invite import Invite
    from fedloom.workflows.results import Comparison

_MOST_LINES = 20
_MEASURES = "backdoor", "own_rows", "worst_tenth", "epsilon", "membership_auc", "exposure"


def show_run(summary: Mapping[str, Any], out: Path) -> None:
    if "parties" in summary:
        _show_parties(summary, out)
        return
    reasons = {"target": " (target reached)", "plateau": " (no further gain)", "budget": " (privacy budget spent)"}
    why = reasons.get(summary["stopped"], "")
    kept = f" Kept the model of round {summary['best_round']}." if "best_round" in summary else ""
    print(f"Finished {summary['rounds']} rounds in {summary['seconds']:.1f} s{why}.{kept}")
    if summary["test"]:
        print(f"Test: {scores_text(summary['test'])}")
    if "epsilon" in summary:
        print(f"Privacy spent: epsilon {summary['epsilon']:.3g}.")
    if shared := summary.get("own_rows", {}).get("shared"):
        for title, own in (("Personal models", summary["own_rows"]), ("The shared model", shared)):
            scores = f"mean {summary['own_rows']['metric']} {own['mean']:.4g}, worst tenth {own['worst_tenth']:.4g}"
            print(f"{title}, on the clients' own rows: {scores}")
    if "leaks" in summary:
        print(f"Leaks: {scores_text(summary['leaks'])}")
    for title, path in (("Measured on the clients' rows, without noise", MEASURES), ("Personal models", "personal")):
        if (out / "private" / path).exists():
            print(f"{title}: {out / 'private' / path}")
    print(f"Model: {out / 'model'}\nReport: {out / 'report.html'}")


def _show_parties(summary: Mapping[str, Any], out: Path) -> None:
    rows, (leader, second, *_) = summary["rows"], summary["parties"]
    if "shared" in rows:
        print(f"The parties share {rows['shared']:,} ids.", *sorted(out.glob("private/**/shared-ids.csv")), sep="\n")
        return
    rounds = f"{summary['rounds']} round{'s' * (summary['rounds'] > 1)}"
    print(f"Finished {rounds} in {summary['seconds']:.1f} s, on {rows['train']:,} shared rows.")
    for name, own in summary["parties"].items():
        if own.get("compressed"):
            print(
                f"{name} compressed its {own['inputs']:,} inputs to {own['directions']} directions first, "
                "since its gradients would otherwise expose single rows."
            )
    titles = {"test": "Test", "alone": f"{leader} alone", "handed_labels": f"{second}, if handed the labels"}
    for key in filter(summary.get, titles):
        print(f"{titles[key]}: {scores_text(summary[key])}")
    print(f"Model: {out / 'model'}\n" * (out / "model").exists() + f"Report: {out / 'report.html'}")


def show_invites(invites: Mapping[Path, Invite], job: Path, keys: Path) -> None:
    first = next(iter(invites.values()))
    print(*(f"Wrote {path}" for path in invites), sep="\n")
    print(
        f"Send each site its own file. It leads to {first.route}, works once, and expires on {first.expires:%Y-%m-%d}."
    )
    print(f"Fingerprint, for sites to compare over another channel: {first.fingerprint}")
    print(f"Next: fedloom serve {job} --keys {keys} --out runs/real")


def confirm() -> bool:
    try:
        return input("Take part? [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def show_site(summary: Mapping[str, Any], out: Path) -> None:
    print(f"Finished {summary['rounds']} rounds.")
    for title, key in (("Personal", "personal"), ("Federated", "test"), ("Alone", "alone")):
        if summary.get(key):
            print(f"{title}, on this site's {summary['rows']['test']:,} held-out rows: {scores_text(summary[key])}")
    if "epsilon" in summary:
        total = f"; in all runs on these rows, {own:.3g}" if (own := summary.get("epsilon_of_all_runs")) else ""
        print(f"Privacy spent in this run: epsilon {summary['epsilon']:.3g}{total}.")
    if (personal := out / "private" / "personal").exists():
        print(f"This site's own model: {personal}")
    print(f"Model: {out / 'model'}\nPrivate report: {out / 'report.html'}\nAll that was sent: {out / 'sent.jsonl'}")


def show_evaluation(result: Mapping[str, Any], whole: bool) -> None:
    if whole:
        print(as_json(result, indent=1).decode(), end="")
        return
    print(f"{result['rows']:,} rows: {scores_text(result['test'])}")
    names = [entry["name"] for entry in result["details"].get("classes", [])]
    if 0 < len(names) <= _MOST_LINES and "confusion" in result["details"]:
        counts = zip(names, result["details"]["confusion"], strict=True)
        _show_table(["true \\ predicted", *names], [[name, *map(str, row)] for name, row in counts])


def show_audit(found: Mapping[str, float]) -> None:
    print(f"On {found['membership_rows']:,} rows of each kind: AUC {found['membership_auc']:.4f}, where chance is 0.5.")
    print(f"At 1% of false alarms, the test finds {found['membership_found']:.1%} of the training rows.")


def show_comparison(comparison: Comparison, out: Path) -> None:
    chief = (comparison.metric, "auc", "few_shot", "teacher_accuracy", *_MEASURES)
    _show_table(*comparison.table([name for name in comparison.metrics if name in chief]), last_wraps=True)
    for rows in comparison.points:
        if (clients := comparison.client_table(rows)) and clients["verdict"]:
            print(*(f"At {key}={value}:" for key, value in rows[0].point.items()), clients["verdict"])
            if len(comparison.points) == 1 and len(clients["lines"]) <= _MOST_LINES and clients["own_rows"]:
                lines = [
                    [c["name"], str(c["test_rows"]), *(str(s or "-") for s in c["scores"])] for c in clients["lines"]
                ]
                _show_table([f"{comparison.metric} at", "test rows", *clients["columns"]], lines)
    print(f"Page: {out / 'report.html'}\nAlso results.csv, clients.csv and results.tex.")


def _show_table(header: Sequence[str], lines: Sequence[Sequence[str]], last_wraps: bool = False) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(header):
        wraps = last_wraps and index == len(header) - 1
        table.add_column(
            Text(name), justify="left" if wraps or not index else "right", overflow="fold", no_wrap=not wraps
        )
    for line in lines:
        table.add_row(*map(Text, line))
    console = Console()
    (console if console.is_terminal else Console(width=10_000)).print(table)  # in a log, lines stay whole
