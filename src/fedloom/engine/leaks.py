"""Measures what a finished model gives away about the rows that it was trained on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from fedloom import seeds
from fedloom.data.partitions import Population
from fedloom.data.table import Array
from fedloom.job.schema import Canaries, Job
from fedloom.job.settings import JobError
from fedloom.tasks.examples import Examples, Ragged
from fedloom.tasks.targets import Classes
from fedloom.tasks.task import Task
from fedloom.tasks.text.base import TextTask
from fedloom.tasks.text.next_word import NextWord
from fedloom.tasks.text.tokens import Words

_ROWS, _TEXTS = 5000, 1000  # of each kind
_BATCH = 64
_RIVALS = 2047  # so that an exposure is at most 11 bits
_FALSE_ALARMS = 0.01


def membership(module: nn.Module, task: Task, members: Examples, others: Examples) -> dict[str, float]:
    """How well a threshold on the loss tells training rows from others (Yeom et al. 2018)."""
    from sklearn.metrics import roc_auc_score, roc_curve

    rows = _alike(task, members, others)
    if not len(rows[0]):
        return {}
    losses = np.concatenate([row_losses(module, task, *pair) for pair in zip((members, others), rows, strict=True)])
    is_member, guesses = np.arange(len(losses)) < len(rows[0]), -np.nan_to_num(losses, nan=np.inf).clip(max=1e30)
    false, true, _ = roc_curve(is_member, guesses)
    return {
        "membership_auc": float(roc_auc_score(is_member, guesses)),
        "membership_found": float(true[false <= _FALSE_ALARMS].max()),
        "membership_rows": len(rows[0]),
    }


def _alike(task: Task, *groups: Examples) -> list[Array]:
    """As many rows of each class from both, or the test would only tell the classes apart."""
    rng, most = np.random.default_rng(0), _TEXTS if isinstance(task, TextTask) else _ROWS
    labels = [own.targets if isinstance(task.target, Classes) else np.zeros(len(own), int) for own in groups]
    pools = [[rng.permutation(np.flatnonzero(own == label)) for own in labels] for label in set(labels[1]) - {-1}]
    pairs = np.concatenate([np.stack([own[: min(map(len, pool))] for own in pool], 1) for pool in pools])
    return list(rng.permutation(pairs)[:most].T)


@torch.no_grad()
def row_losses(module: nn.Module, task: Task, examples: Examples, rows: Array) -> Array:
    module, target = module.eval(), task.target
    if hasattr(target, "row_losses"):
        outputs, targets = task.outcomes(module, examples, rows, _BATCH, False)
        # In doubles, since a confident model's losses round to zero.
        return target.row_losses(outputs.double() if isinstance(target, Classes) else outputs, targets).numpy()
    device = next(module.parameters()).device
    batches = (task.batch(examples, examples.pieces(row), device) for row in rows[:, None])
    return np.array([float(target.loss(task.outputs(module, *own), own.targets)) for own in batches])


@dataclass(frozen=True)
class Planted:
    """Random phrases, each in the rows of some clients (Carlini et al. 2019; Thakkar et al. 2021)."""

    task: NextWord
    settings: Canaries
    seed: int

    @classmethod
    def of(cls, job: Job, task: Task) -> Planted | None:
        if (settings := job.privacy.canaries) is None:
            return None
        if not isinstance(task, NextWord):
            raise JobError(f"privacy.canaries is for language-modeling, not {task.name}. Use privacy.audit.")
        if settings.length > task.features.max_length:
            raise JobError("privacy.canaries.length is above data.max_length. Lower it.")
        return cls(task, settings, job.data.split_seed or 0)

    def among(self, examples: dict[str, Examples], population: Population) -> tuple[dict[str, Examples], Population]:
        train = examples["train"]
        settings, rng = self.settings, seeds.stream(self.seed, "canaries' clients")
        if (holders := settings.clients) > len(population):
            raise JobError(f"privacy.canaries.clients = {holders}, but there are {len(population)} clients. Lower it.")
        owners = np.concatenate([rng.choice(len(population), holders, replace=False) for _ in range(settings.count)])
        added = self._examples(self._phrases()[: settings.count].repeat(holders * settings.repeats, 0))
        assert train.first_pieces is not None
        firsts = np.concatenate([train.first_pieces, train.first_pieces[-1] + 1 + np.arange(len(added))])
        train = train.replace(
            inputs=train.inputs.then(added.inputs), targets=train.targets.then(added.targets), first_pieces=firsts
        )
        owners = np.concatenate([population.owners(), owners.repeat(settings.repeats)])
        return examples | {"train": train}, Population.from_owners(owners)

    @torch.no_grad()
    def exposure(self, module: nn.Module) -> dict[str, float]:
        """In bits: how much sooner than by chance a phrase comes among others of its kind, ordered by their loss."""
        phrases = self._examples(self._phrases())
        losses = np.array(self.task.tallies(module.eval(), phrases, np.arange(len(phrases))))[:, 0]
        planted, rivals = np.split(losses, [self.settings.count])
        bits = np.log2(_RIVALS + 1) - np.log2(1 + (rivals < planted[:, None]).sum(1))
        return {"exposure": float(bits.mean()), "most_exposure": float(bits.max())}

    def _phrases(self) -> Array:
        """The planted ones, and then their rivals."""
        features = self.task.features
        size = features.shape[0] if isinstance(features, Words) else features.tokenizer.vocab_size
        words, shape = (
            np.setdiff1d(np.arange(size), features.special),
            (self.settings.count + _RIVALS, self.settings.length),
        )
        return seeds.stream(self.seed, "canaries").choice(words, shape)

    def _examples(self, phrases: Array) -> Examples:
        inputs = [self.task.features.start + own[:-1] for own in phrases.tolist()]
        return Examples(Ragged.of(inputs), Ragged.of(phrases.tolist()))
