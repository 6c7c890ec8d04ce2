"""`fedloom run` for a job with parties, all of whose files are on this machine."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedloom.errors import FedloomError
from fedloom.job.settings import JobError
from fedloom.runs.folder import RunFolder
from fedloom.tasks.targets import Classes
from fedloom.vertical.columns import Columns
from fedloom.vertical.coordinator import coordinate
from fedloom.vertical.holding import learn_target
from fedloom.vertical.journal import Journal, Narrator
from fedloom.vertical.memory import PartyMemory
from fedloom.vertical.party import Party
from fedloom.vertical.plan import Plan
from fedloom.vertical.post import COORDINATOR, Post
from fedloom.vertical.scoring import scores
from fedloom.vertical.together import play

Role = Callable[[Post], Any]
Stage = Callable[[Plan, Mapping[str, Role], RunFolder], dict[str, Any]]  # plays the roles, and gives the summary


def simulate(
    plan: Plan, train: Any, test: Any, folder: RunFolder, narrator: Narrator, stage: Stage | None = None
) -> dict[str, Any]:
    """Returns the summary. `train` and `test` may have a data frame for each party, in place of its files."""
    folder.check()
    parties = {name: Party.read(plan, name, *_sources(plan, name, train, test)) for name in plan.parties}
    with folder.locked():
        contents = {key: digest for party in parties.values() for key, digest in party.contents.items()}
        journal = Journal(plan, folder, contents, narrator)
        if journal.is_finished and (folder.model.exists() or not plan.method.trains):
            return folder.read_summary()
        roles: dict[str, Role] = {name: partial(_take_part, party, folder) for name, party in parties.items()}
        roles[COORDINATOR] = partial(coordinate, plan=plan, journal=journal)
        summary = stage(plan, roles, folder) if stage else play(plan.parties, roles)[COORDINATOR]
        if plan.method.teaches and summary["test"]:
            summary["handed_labels"] = _with_labels_handed_over(
                parties[plan.parties[0]], parties[plan.parties[1]], folder
            )
        journal.finish(summary)
    return summary


def private_folder(folder: RunFolder, party: str) -> Path:
    return folder.private.absolute() / "parties" / party


def _take_part(party: Party, folder: RunFolder, post: Post) -> None:
    if part := party.take_part(post, private_folder(folder, party.name)).part:
        part.save(folder.model)


def _sources(plan: Plan, name: str, train: Any, test: Any) -> tuple[Any, Any]:
    for given in (own for own in (train, test) if own is not None):
        if not isinstance(given, Mapping) or given.keys() - set(plan.parties):
            raise FedloomError(f"Pass a dict with a data frame for each party: {', '.join(plan.parties)}.")
    table = (plan.job.parties or {})[name]
    if (own := (train or {}).get(name, table.train)) is None:
        raise JobError(f"parties.{name}.train is missing. Name the party's file.")
    return own, (test or {}).get(name, table.test)


def _with_labels_handed_over(teacher: Party, student: Party, folder: RunFolder) -> dict[str, float]:
    """The scores of a plain linear model on all of the student's inputs, which only a simulation can fit."""
    from sklearn.linear_model import LogisticRegression, Ridge

    tables = []
    for party in (teacher, student):
        memory = PartyMemory.read(private_folder(folder, party.name), party.plan.identity(party.contents))
        assert memory
        tables.append((party.train.table.take(memory.train), (party.test or party.train).table.take(memory.test)))
    (labelled, scored), (shared, _) = tables
    target = learn_target(teacher.train.data, teacher.train.table, labelled)
    columns, labels = Columns.learn(student.train.data, shared), target.encode(labelled)
    inputs, others = (np.nan_to_num(columns.encode(own)) for own in tables[1])
    if not isinstance(target, Classes):
        outputs = Ridge().fit(inputs[is_known := ~np.isnan(labels)], labels[is_known]).predict(others)[:, None]
        return scores(target, outputs, scored)["test"]
    model = LogisticRegression(max_iter=1000).fit(inputs[labels >= 0], labels[labels >= 0])
    chances = np.zeros((len(others), target.outputs))
    chances[:, model.classes_] = model.predict_proba(others)
    return scores(target, np.log(chances + 1e-12), scored)["test"]
