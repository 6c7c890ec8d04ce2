"""Before the first round: the sites agree on the columns, and sum what preprocessing needs."""

from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np

from fedloom.data.table import column_key, natural_order
from fedloom.deploy.protocol import FEWEST_ROWS, Columns, Labels, Statistic
from fedloom.deploy.server.hub import Hub
from fedloom.deploy.server.polling import take_poll
from fedloom.deploy.server.premises import Premises, own_tables
from fedloom.deploy.server.tally import Poll, fault_unless_finite
from fedloom.deploy.terms import Terms
from fedloom.engine import fine_tuning
from fedloom.engine.dataset import with_layout
from fedloom.engine.few_labels import check_every_class
from fedloom.engine.private_runs import NOMINAL_ROWS
from fedloom.engine.public_rows import public_classes, public_table, public_task
from fedloom.errors import FedloomError, listed, printable
from fedloom.job.schema import TEXT_TASKS
from fedloom.job.settings import JobError
from fedloom.messages import Record
from fedloom.tasks.features import TableFeatures
from fedloom.tasks.holder import COMMON
from fedloom.tasks.layout import Layout, agree
from fedloom.tasks.learning import checked_classes, declared_classes, distinct_classes, learn_task
from fedloom.tasks.statistics import Survey, common_names
from fedloom.tasks.targets import Classes, speller

_STATISTIC_BYTES = 1 << 30
_SOURCE = "The sites' data"


class Agreement(Record):
    """It is kept beside the checkpoint, and holds for the whole run."""

    run: str
    terms: Terms
    sites: list[str]  # in the order of their numbers
    founders: int  # the first so many were invited before the run began
    layout: Layout
    classes: list[str] | None
    task: dict[str, Any]
    rows: dict[str, int]


class _Panel:
    """Statistics fit together only if the same sites answer every question."""

    def __init__(self, hub: Hub, masked: bool) -> None:
        self._hub, self._masked = hub, masked
        self.sites: list[str] | None = None

    def ask(self, name: str, *arguments: Any) -> Any:
        hub = self._hub
        while True:
            sites = natural_order(list(hub.await_quorum()))
            poll = Poll(
                lambda _: Statistic(name, arguments),
                sites,
                hub.quorum,
                "counting",
                _STATISTIC_BYTES,
                fault_unless_finite,
            )
            tally = take_poll(hub, poll, self._masked, self.sites)
            if tally.left_out or len(tally.replies) > 1:
                raise FedloomError(
                    f"Preprocessing failed: the statistics of {', '.join(tally.left_out or tally.sites)} are not "
                    "finite, or do not fit together. Have their rows checked with fedloom join --check."
                )
            if tally.replies:
                _, self.sites, total = tally.replies[0]
                return total


def prepare(hub: Hub, premises: Premises, run: str, grace: float) -> Agreement:
    job, invited = premises.parts.job, hub.keys.roster().welcome()
    masked = bool(job.privacy.secure_aggregation)
    layout, grace = (premises.layout, grace) if premises.layout else _agree_on_columns(hub, invited, grace)
    if layout.task in TEXT_TASKS and not (premises.division or fine_tuning.applies(job)):
        raise JobError(f'the sites hold text, which has other defaults. Set data.task = "{layout.task}".')
    hub.brief(Columns(layout), "checking its columns")
    _gather(hub, invited, grace)
    data = with_layout(job.data, layout)
    classes = premises.classes if premises.division else declared_classes(data)
    panel = _Panel(hub, masked)
    if job.privacy.dp:
        return _from_public_rows(hub, premises, run, layout, panel)
    counts: dict[str, int] = {}
    has_few_labels = data.has_classes and premises.parts.algorithm.keeps_unlabeled
    own = _own_labels(premises, layout) if has_few_labels else {}
    if classes is None and layout.has_names:
        classes = list(counts := _find_classes(hub, Survey(layout, _Panel(hub, masked).ask), panel, own))
    hub.brief(Labels(classes), "checking its labels")
    _gather(hub, (), 0)
    rows = {split: count for split, count in panel.ask("sizes").items() if count}
    if gaps := rows.pop("unlabeled", 0):
        rows["labeled"] = rows["train"] - gaps
    if classes and has_few_labels and premises.parts.algorithm.takes_unlabeled:
        at_server = np.isin(classes, list(map(speller(classes), own)))  # type: ignore[arg-type]
        check_every_class(classes, at_server | (panel.ask("holds", classes) != 0))
    if rows.get("train", 0) < FEWEST_ROWS:
        raise FedloomError(
            f"The sites have fewer than {FEWEST_ROWS} training rows in all, which statistics would give away."
        )
    target = checked_classes(layout.label.name, classes, _SOURCE) if classes else None
    if target and data.has_classes:
        target = _grouped(target, premises, counts, Survey(layout, panel.ask))
    task = learn_task(Survey(layout, panel.ask, FEWEST_ROWS), data, target, premises.parts.model_part, _SOURCE)
    hub.say(f"Preprocessing is from {listed(panel.sites or [])}.")
    for category in task.features.categories if isinstance(task.features, TableFeatures) else ():
        hub.say(printable(f"Values of {category.name}: {listed(category.names)}"))
    if classes:
        hub.say(printable(f"Classes: {listed(classes)}"))
    sites = hub.keys.roster().welcome()
    return Agreement(run, premises.terms, sites, len(sites), layout, classes, task.config(), rows)


def _from_public_rows(hub: Hub, premises: Premises, run: str, layout: Layout, panel: _Panel) -> Agreement:
    """The sites are asked nothing, but at the record level for their number of rows."""
    job, label = premises.parts.job, layout.label.name
    data = with_layout(job.data, layout)
    table, classes = public_table(data, job.server, own_tables(premises, layout)), None
    if premises.classes:
        classes = Classes(label, premises.classes)
    elif layout.has_names:
        classes = public_classes(data, label, table and layout.labels(table))
    task = public_task(layout, data, table, classes, premises.parts.model_part)
    hub.brief(Labels(names := classes.names if classes else None), "checking its labels")
    _gather(hub, (), 0)
    sites = hub.keys.roster().welcome()
    rows = {"train": NOMINAL_ROWS * len(sites) if job.privacy.hides_clients else panel.ask("sizes")["train"]}
    return Agreement(run, premises.terms, sites, len(sites), layout, names, task.config(), rows)


def _own_labels(premises: Premises, layout: Layout) -> dict[str, int]:
    table = own_tables(premises, layout).get("server")
    return table.text(layout.label.name).counts() if table else {}


def _grouped(classes: Classes, premises: Premises, counts: dict[str, int], survey: Survey) -> Classes:
    """Where the job declares the classes, the sites count them only if it asks for groups too."""
    shots = premises.parts.job.data.shots
    if premises.division and premises.division.classes:
        return premises.division.classes
    counts = counts or (common_names(survey, "label")[classes.column] if shots else {})
    sizes, spelt = np.zeros(classes.outputs, np.int64), speller(classes.names)
    for name, count in counts.items():
        if (known := spelt(name)) is not None:
            sizes[classes.names.index(known)] += count
    return classes.grouped(sizes, shots)


def _gather(hub: Hub, invited: Collection[str], grace: float) -> None:
    """Gives a site that was told that it does not fit the time to mend that."""
    here = set(hub.seats())
    hub.assemble(invited, grace)
    while left := here - hub.seats().keys():
        here = set(hub.seats())
        hub.assemble(left, hub.deploy.grace)


def _agree_on_columns(hub: Hub, invited: Collection[str], grace: float) -> tuple[Layout, float]:
    """The layout, and what is left of the grace."""

    def undecided() -> Collection[str]:
        seats = hub.seats()
        votes = Counter(_outline(seat.layout) for seat in seats.values())
        # A site that differs from most is told at once, unless an empty column leaves room for doubt.
        is_settled = len(votes) > 1 and 2 * max(votes.values()) > len(invited)
        is_settled &= not any(field.is_empty for seat in seats.values() for field in seat.layout.inputs)
        return () if is_settled else set(invited) - seats.keys()

    while True:
        hub.pause(lambda: undecided() if len(hub.seats()) < hub.quorum else (), f"for {hub.quorum} sites")
        grace = grace if hub.allow(undecided, grace) else 0
        if seats := hub.seats():
            layouts = [seats[site].layout for site in natural_order(list(seats))]
            votes = Counter(map(_outline, layouts))
            return agree(sorted(layouts, key=lambda layout: -votes[_outline(layout)])), grace


def _outline(layout: Layout) -> tuple[Any, ...]:
    return layout.task, frozenset((column_key(field.name), field.kind) for field in layout.inputs)


def _find_classes(hub: Hub, survey: Survey, panel: _Panel, own: dict[str, int]) -> dict[str, int]:
    """`own` counts the server's labels, where those make classes too."""
    found = Counter(common_names(survey, "label")[survey.layout.label.name]) + Counter(own)
    names = list(counts := distinct_classes(found))
    if len(names) < 2:
        raise JobError(
            f"fewer than two labels occur {COMMON} times at all sites together. List them in data.classes; "
            "or if the sites have no labels, name the server's in server.labeled."
        )
    hub.brief(Labels(names, list(counts.values())), "checking its labels")
    _gather(hub, (), 0)
    # A site whose labels did not fit has left, or has mapped them. Its spellings are no classes.
    held = zip(names, panel.ask("holds", names), strict=True)
    return {name: counts[name] for name, is_held in held if is_held or name in map(speller(names), own)}
