"""What a site's operator is shown before anything leaves the site, and the record that it was accepted."""

import json
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path

from fedloom.algorithms.base import Algorithm
from fedloom.algorithms.catalog import ALGORITHMS
from fedloom.deploy.invite import Invite
from fedloom.deploy.site.rows import Rows
from fedloom.deploy.site.sent_log import SentLog
from fedloom.deploy.terms import Terms
from fedloom.errors import FedloomError, listed, printable
from fedloom.job.loading import dotted, lookup
from fedloom.storage import write_atomically

_MOST_COLUMNS = 200
_READABLE = """
  - the names, kinds and units of those columns, which of them are empty, and whether the site has rows to score
  - when the site is connected and busy; that it does not fit or has failed, without the details"""
_SECURE = f"""What leaves this site, readable by the server:{_READABLE}
What leaves it only masked, so that the server learns the sum over three sites or more:"""
_PLAIN = f"""SECURE AGGREGATION IS OFF. A model's change can reveal the rows that it was trained on.
What leaves this site, all of it readable by the server:{_READABLE}"""
_SUMS = """
  - the number of rows, and of those without a label; totals and squared deviations of each column of numbers
  - counts of labels and categories by hash, and the names that occur ten times or more at all sites together
  - for text: counts of characters; for an LSTM, of words by hash, and the words that several sites use
  - for a pretrained classifier, once: sums of its features for each class, and of their products
  - in each round, this site's change to the model, and its training loss
  - sums from which the model's scores on this site's held-out rows follow"""
_UNDER_DP = {
    "client": """
  - in each round, this site's change to the model, cut to a common length, and whether it was longer
  THE SERVER ADDS THE NOISE. privacy.dp protects this site from all who see the model, but not from the server.""",
    "record": """
  - the number of training rows
  - in each round, this site's change to the model, from steps to which the site itself has added noise
  privacy.dp protects each training row from everyone, the server included. The site keeps count of what it spends.""",
}
_KEPT = """
Rows, ids, other columns and this site's report stay here. Every message is logged in sent.jsonl.
The server and every site get the model, and what is sent back in each round."""


def heading(invite: Invite, terms: Terms, rows: str, columns: Sequence[str]) -> str:
    """Who asks, for which job, and what it reads."""
    invited, now = dict(dotted(invite.terms.job)), dict(dotted(terms.job))
    job = [
        f"{key} = {_shown(now.get(key))}"
        + f"    <- CHANGED: your invite had {_shown(invited.get(key))}" * (invited.get(key) != now.get(key))
        for key in now | invited
    ]
    code = [f"runs your own copy of the code for {key}, SHA-256 {digest}" for key, digest in terms.code.items()]
    lines = [
        f"Site: {invite.site}",
        f"Server: {invite.route}",
        f"Fingerprint: {invite.fingerprint}",
        "The job (other settings take their defaults):",
        *(f"  {line}" for line in (*job, *code)),
        f"Your rows: {rows}",
        *textwrap.wrap(f"Columns used: {listed(columns, _MOST_COLUMNS)}", 118, subsequent_indent="  "),
    ]
    return "\n".join(map(printable, lines))


def disclosure(invite: Invite, terms: Terms, rows: Rows) -> str:
    layout = rows.layout
    held = f"{sum(map(len, rows.tables.values())):,}, for {layout.task} of {layout.label.name!r}"
    algorithm = ALGORITHMS.get(str(lookup(terms.job, "algorithm.name")), Algorithm)
    sums = _SUMS + "".join(f"\n  - {line}" for line in algorithm.discloses)
    sums = _UNDER_DP.get(str(terms.dp_level), sums)
    first = heading(invite, terms, held, [field.name for field in layout.inputs])
    return first + "\n" + (_SECURE if terms.is_secure else _PLAIN) + sums + _KEPT


def _shown(value: object) -> str:
    return "the default" if value is None else json.dumps(value, ensure_ascii=False)


class Acceptance:
    def __init__(self, private: Path) -> None:
        self._path = private / "accepted.json"
        self._stored = json.loads(self._path.read_bytes()) if self._path.exists() else {}

    @property
    def was_secure(self) -> bool:
        return bool(self._stored.get("secure"))

    def obtain(
        self, terms: Terms, columns: list[str], shown: str, confirm: Callable[[], bool] | None, sent: SentLog
    ) -> None:
        """Asks unless these terms and columns were accepted before."""
        if self._stored != (record := {"job": terms.digest, "secure": terms.is_secure, "columns": columns}):
            ask(shown, confirm, sent)
            write_atomically(self._path, [json.dumps(record).encode()])


def ask(shown: str, confirm: Callable[[], bool] | None, sent: SentLog) -> None:
    """Without `confirm`, what is shown counts as accepted."""
    print(shown, flush=True)
    if confirm and not confirm():
        raise FedloomError("Not joined; nothing about the rows was sent. To accept unasked, pass --yes.")
    sent.note_consent(shown, was_asked=confirm is not None)
