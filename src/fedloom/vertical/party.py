"""One party's way through a run: aligning, the rounds, scoring, and its part of the model."""

import hashlib
import itertools
import logging
import time
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from fedloom import seeds
from fedloom.allocator import return_freed_memory
from fedloom.data.table import Array, Table
from fedloom.data.writing import write_csv
from fedloom.errors import FedloomError, listed
from fedloom.job.settings import JobError
from fedloom.version import __version__
from fedloom.vertical.alignment import align
from fedloom.vertical.basis import Tensors
from fedloom.vertical.columns import Columns
from fedloom.vertical.holding import Holding, learn_target, warn_of_far_labels
from fedloom.vertical.journal import Journal
from fedloom.vertical.letters import Closing, Ending, Legend, RoundLine, Stored
from fedloom.vertical.memory import PartyMemory, agree_on_start
from fedloom.vertical.method import Labels, Study
from fedloom.vertical.part import TARGET, ModelPart
from fedloom.vertical.plan import Plan
from fedloom.vertical.post import COORDINATOR, JointError, Post
from fedloom.vertical.scoring import scores

log = logging.getLogger("fedloom")

SHARED_IDS = "shared-ids.csv"
LEAST_ROWS = 50  # to train on
_TEST_FRACTION = 0.2


@dataclass(frozen=True)
class Party:
    name: str
    plan: Plan
    train: Holding
    test: Holding | None

    @classmethod
    def read(cls, plan: Plan, name: str, train: Any, test: Any) -> Party:
        """Refuses all that a party can find wrong by itself."""
        method, data = plan.method, plan.data_of(name)
        own = Holding.read(f"parties.{name}.train", train, data)
        other = None if test is None else Holding.read(f"parties.{name}.test", test, own.data)
        if other and (plan.job.data.overlap or plan.job.data.test_fraction):
            raise JobError("there are test files, so data.overlap and data.test_fraction have no use. Remove them.")
        if other and (both := len(set(own.ids).intersection(other.ids))):
            raise FedloomError(f"{other.table.name}: {both:,} of its ids are training ids too. Remove them from one.")
        if not method.trains:
            return cls(name, plan, own, None)
        if data.label:
            own, other = own.labelled(keeps_all=method.teaches), other and other.labelled(keeps_all=False)
            target = learn_target(own.data, own.table, own.table)
            for holding in filter(None, (own, other)):
                target.encode(holding.table)
            if not own.data.has_classes:
                warn_of_far_labels(own.data, own.table)
        columns = Columns.learn(own.data, own.table)
        sources = columns.sources(columns.encode(own.table))
        if other:
            columns.encode(other.table)
        if not (data.label or sources):
            raise FedloomError(f"{own.table.name} has no column of numbers, dates or categories that varies.")
        if method.shows_scores and not data.label and sources == 1 and len(plan.parties) == 2:
            raise FedloomError(
                f"{own.table.name} has one input, or several that say the same, so its scores would show it to "
                f'{plan.parties[0]}. Add columns, or use algorithm.name = "secureboost".'
            )
        return cls(name, plan, own, other)

    @cached_property
    def contents(self) -> dict[str, str]:
        files = {"train": self.train, "test": self.test}
        return {f"parties.{self.name}.{key}": own.digest() for key, own in files.items() if own}

    def take_part(self, post: Post, private: Path, journal: Journal | None = None) -> Outcome:
        with post.sharing_objections():
            return _Run(self, post, private, journal).finish()


@dataclass(frozen=True)
class Outcome:
    summary: dict[str, Any]
    part: ModelPart | None
    memory: PartyMemory


class _Run:
    def __init__(self, party: Party, post: Post, private: Path, journal: Journal | None) -> None:
        self._party, self._post, self._private, self._journal = party, post, private, journal
        self._plan, self._method, self._began = party.plan, party.plan.method, time.perf_counter()
        self._warnings: list[str] = []
        memory = PartyMemory.read(private, identity := party.plan.identity(party.contents))
        start = agree_on_start(post, memory, party.test is not None)
        self._history, self._earlier_seconds = start.history, sum(line["seconds"] for line in start.history)
        if journal:
            journal.begin(start.history)
        if not (memory and start.is_aligned):
            memory = PartyMemory(identity, start.run, *self._aligned_rows(start.run), {0: {}}, self._warnings)
            memory.write(private)
        self._memory = memory

    def finish(self) -> Outcome:
        if not self._method.trains:
            ids = [[self._party.train.ids[row]] for row in self._memory.train]
            write_csv(self._private / SHARED_IDS, [str(self._party.train.data.id)], ids)
            return self._close(None, {}, {})
        party, post, method, memory = self._party, self._post, self._method, self._memory
        whole, held = party.train.table, party.test or party.train
        # In the order of the ids, so that the order of a file's rows does not change the model.
        rows = set(range(len(whole))).difference(memory.train.tolist(), () if party.test else memory.test.tolist())
        own = whole.take(np.array([*memory.train.tolist(), *sorted(rows, key=party.train.ids.__getitem__)]))
        columns, test = Columns.learn(party.train.data, own), held.table.take(memory.test)
        study = self._study(columns, own, len(memory.train))
        state, inputs = self._train(study), columns.encode(test)
        tensors = method.model(post, study, state)
        outputs, target = method.outputs(post, tensors, inputs), study.labels.target if study.labels else None
        results = {}
        if target and len(test):
            joint = scores(target, outputs, test)
            results = joint | {"alone": scores(target, self._alone(study, inputs), test)["test"]}
            if untested := [own["name"] for own in joint["details"].get("classes", []) if not own["rows"]]:
                log.warning(
                    warning := f"No test row has the class {listed(untested)}, so the scores say nothing of it."
                )
                results["warnings"] = [*memory.warnings, warning]
        if method.teaches:
            link: Tensors = {name: tensors[name] for name in ("slopes", "shifts") if name in tensors}
            letter = post.announce(lambda: Legend(TARGET.dump_python(target) if target else {}, link), Legend)
            target, tensors = TARGET.validate_python(letter.target), tensors | letter.tensors
        assert self._plan.job.algorithm
        part = ModelPart(
            f"{memory.run}-{len(self._history)}",
            party.name,
            post.parties,
            self._plan.job.algorithm.model_dump(exclude_none=True),
            ModelPart.lasting_reading(party.train.data),
            columns,
            target,
            tensors,
        )
        return self._close(part, {"inputs": columns.width} | method.facts(state), results)

    def _aligned_rows(self, run: str) -> tuple[Array, Array]:
        party, data = self._party, self._plan.job.data
        if not self._method.trains:
            return self._shared(party.train.ids, run, 1), np.zeros(0, np.int64)
        fraction = 0 if party.test else _TEST_FRACTION if data.test_fraction is None else data.test_fraction
        if (data.overlap or LEAST_ROWS) < LEAST_ROWS:
            raise JointError(f"data.overlap should be at least {LEAST_ROWS}.")
        least = data.overlap or int(np.ceil(LEAST_ROWS / (1 - fraction)))
        rows = self._shared(party.train.ids, run, least)
        if party.test:
            return rows, self._shared(party.test.ids, f"{run} test", 1)
        seed = self._plan.job.seed if data.split_seed is None else data.split_seed
        order = seeds.stream(seed, "shared rows").permutation(len(rows))
        train, test = np.split(order, [data.overlap or len(rows) - int(fraction * len(rows))])
        return rows[np.sort(train)], rows[np.sort(test)]

    def _shared(self, ids: list[str], run: str, least: int) -> Array:
        alignment = align(self._post, ids, run, least)
        self._warnings += alignment.warnings
        return alignment.rows

    def _study(self, columns: Columns, own: Table, shared: int) -> Study:
        """The first so many rows are the `shared` ones."""
        labels, holding = None, self._party.train
        if self._post.leads:
            target = learn_target(holding.data, holding.table, own)
            labels = Labels(target, (encoded := target.encode(own))[:shared], encoded)
            if len(np.unique(labels.shared[labels.is_known(labels.shared)])) < 2:
                raise JointError(f"The shared training rows need different labels, but at {self._post.name} have not.")
        return_freed_memory()
        return Study((inputs := columns.encode(own))[:shared], inputs, labels, self._plan.job.seed)

    def _train(self, study: Study) -> Tensors:
        post, done = self._post, len(self._history)
        state, mark = self._memory.states[done], time.perf_counter()
        wanted = range(done + 1, (done if self._memory.last_round == done else self._plan.rounds) + 1)
        for number, round in zip(wanted, self._method.rounds(post, study, state, done), strict=False):
            states, state = {number - 1: state, number: round.state}, round.state
            self._memory = self._memory.replace(states=states, last_round=number if round.is_last else None)
            if not post.leads:
                self._memory.write(self._private)
                post.send(post.leader, Stored(post.bytes_sent))
            line = post.announce(partial(self._progress, round.loss, mark), RoundLine, also=[COORDINATOR]).line
            self._history.append(line)
            mark, post.bytes_sent = time.perf_counter(), 0
            if self._journal:
                self._journal.add(line)
            if round.is_last:
                break
        return state

    def _progress(self, loss: float | None, began: float) -> RoundLine:
        up = sum(letter.sent for letter in self._post.gather(Stored).values())
        line = {"round": len(self._history) + 1, "seconds": round(time.perf_counter() - began, 6)}
        line |= {"bytes_up": up, "bytes_down": self._post.bytes_sent} | ({} if loss is None else {"train_loss": loss})
        self._memory.replace(history=(*self._history, line)).write(self._private)
        return RoundLine(line)

    def _alone(self, study: Study, inputs: Array) -> Array:
        """The label holder's outputs without the others, from all its labelled rows but the test rows."""
        assert study.labels
        method, post, labels = self._method.for_one_party(), self._post.alone(), study.labels
        known, own = labels.own[is_known := labels.is_known(labels.own)], study.own[is_known]
        study = Study(own, own, Labels(labels.target, known, known), study.seed)
        for round in itertools.islice(method.rounds(post, study, {}, 0), self._plan.rounds):
            if round.is_last:
                break
        return method.outputs(post, method.model(post, study, round.state), inputs)

    def _close(self, part: ModelPart | None, facts: dict[str, int], results: dict[str, Any]) -> Outcome:
        post, memory = self._post, self._memory
        own = Closing({"rows": len(self._party.train.ids)} | facts, part.digest if part else "")
        if not post.leads:
            post.send(post.leader, own)

        def ending() -> Ending:
            closings = {post.name: own} | post.gather(Closing)
            summary = {
                "rounds": len(self._history),
                "seconds": round(self._earlier_seconds + time.perf_counter() - self._began, 3),
                "model_sha256": hashlib.sha256(" ".join(x.digest for x in closings.values()).encode()).hexdigest(),
                "test": {},
                "warnings": memory.warnings,
                **results,
                "stopped": "converged" if memory.last_round and self._method.needs_coordinator else "rounds",
                **{key: sum(line[key] for line in self._history) for key in ("bytes_up", "bytes_down")},
                "rows": {"train": len(memory.train), "test": len(memory.test)}
                if part
                else {"shared": len(memory.train)},
                "parties": {name: closing.facts for name, closing in closings.items()},
                "fedloom": __version__,
            }
            return Ending(summary)

        return Outcome(post.announce(ending, Ending, also=[COORDINATOR]).summary, part, memory)
