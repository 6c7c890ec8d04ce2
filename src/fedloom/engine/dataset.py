"""From a job's divided rows to encoded examples, through the federated preprocessing step."""

import dataclasses
import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from fedloom.allocator import return_freed_memory
from fedloom.data.table import Table, natural_order
from fedloom.engine import defaults
from fedloom.engine.parts import Given, Parts
from fedloom.engine.public_rows import public_classes, public_table, public_task
from fedloom.engine.server_data import UNLABELED
from fedloom.engine.splitting import Division, divide
from fedloom.job.schema import Data
from fedloom.models.transformer import SECOND_TEXT
from fedloom.tasks.examples import Examples
from fedloom.tasks.features import TableFeatures
from fedloom.tasks.holder import Holder
from fedloom.tasks.layout import Layout, describe
from fedloom.tasks.learning import checked_classes, declared_classes, learn_task, with_images_decoded
from fedloom.tasks.statistics import Survey
from fedloom.tasks.targets import Classes
from fedloom.tasks.task import Task
from fedloom.tasks.text.base import note_cut_short
from fedloom.tasks.text.tokens import Subwords

log = logging.getLogger("fedloom")

_MANY_UNKNOWN = 0.1


@dataclass(frozen=True)
class Dataset:
    division: Division
    task: Task
    examples: dict[str, Examples]  # those in this process, by the name of the table
    digests: dict[str, str] = field(default_factory=dict)  # of the content, by the job's key
    elsewhere: dict[str, int] = field(default_factory=dict)  # how many rows real sites hold

    @cached_property
    def rows(self) -> dict[str, int]:
        """Where some training rows have no label, "labeled" counts the others."""
        rows = self.elsewhere | {name: len(examples) for name, examples in self.examples.items()}
        if isinstance(self.task.target, Classes) and "train" in self.examples:
            labels = int(np.count_nonzero(self.examples["train"].targets >= 0))
            rows |= {"labeled": labels} if labels < rows["train"] else {}
        return rows

    @property
    def labels(self) -> int:
        """At the clients."""
        return self.rows.get("labeled", self.rows["train"])


def load_dataset(parts: Parts, given: Given) -> Dataset:
    with ThreadPoolExecutor(1) as pool:  # hashing the files uses a core that splitting and encoding leave idle
        digests: dict[str, Future[str]] = {}
        divided = divide(parts, given, lambda key, source: digests.update({key: pool.submit(source.digest)}))
        return dataclasses.replace(encode(parts, *divided), digests={key: own.result() for key, own in digests.items()})


def encode(parts: Parts, division: Division, tables: dict[str, Table]) -> Dataset:
    layout = layout_of(parts, division.data, tables["train"])
    train = with_images_decoded(tables["train"], layout)
    if (first := layout.inputs[0]).is_raw:
        bad = ~np.isfinite(train.numbers(first.name)).reshape(len(train), -1).all(axis=1)
        if bad.any():
            log.warning(
                f"{train.error_at(int(bad.argmax()), 'the input holds NaN or infinity')}; the model gets it so."
            )
    data, classes = division.data, classes_of(parts, division, layout, tables)
    if parts.job.privacy.dp:
        task = public_task(layout, data, public_table(data, parts.job.server, tables), classes, parts.model_part)
    else:
        # Answers add up over rows, so one holder of them all answers as the many clients would.
        survey = Survey(layout, Holder(train, layout, division.population).answer)
        task = learn_task(survey, data, classes, parts.model_part, train.name)
    return_freed_memory()
    division = dataclasses.replace(division, data=with_layout(division.data, layout))
    examples = encode_tables(task, tables | {"train": train})
    if isinstance(task.features, TableFeatures) and (parts.job.privacy.dp or data.ranges or data.categories):
        for surprise in task.features.surprises(train, examples["train"].inputs):
            log.warning(f"{surprise} Check data.ranges and data.categories, or the server's own file.")
    return Dataset(division, task, examples | {"train": examples["train"].replace(hidden=division.hidden)})


def encode_tables(task: Task, tables: dict[str, Table]) -> dict[str, Examples]:
    encoded = {
        name: task.encode(table, labelled=name not in ("unlabeled", UNLABELED)) for name, table in tables.items()
    }
    for name, examples in encoded.items():
        note_cut_short(f"The {name.replace('_', ' ')} rows", examples.cut_short, len(examples))
    if isinstance(features := task.features, Subwords) and "train" in encoded:
        share = np.mean(encoded["train"].inputs.values % SECOND_TEXT == features.unknown)
        if share > _MANY_UNKNOWN and [features.unknown] != features.end:
            log.warning(
                f"The model's tokenizer does not know {share:.0%} of the tokens. Use a model for this language."
            )
    return encoded


def classes_of(parts: Parts, division: Division, layout: Layout, tables: dict[str, Table]) -> Classes | None:
    """The classes, or the tags."""
    if layout.task != "sequence-tagging":
        return division.classes
    data, tags, label = division.data, layout.labels(tables["train"]), layout.label.name
    if parts.job.privacy.dp:
        public = public_table(data, parts.job.server, tables)
        classes = public_classes(data, label, public and layout.labels(public))
    else:
        classes = checked_classes(label, declared_classes(data) or natural_order(tags.text(label).names), tags.name)
    classes.encode(tags)
    return classes


def layout_of(parts: Parts, data: Data, table: Table) -> Layout:
    return describe(data, table, defaults.longest_image_side(parts.job.model, own=parts.model is not None))


def with_layout(data: Data, layout: Layout) -> Data:
    """The settings, with what the layout has settled."""
    first, names = layout.inputs[0], [field.name for field in layout.inputs]
    size = list(first.shape[1:]) if first.is_image else None
    return data.filled(task=layout.task, label=layout.label.name, input=names, image_size=size)
