"""Federated transfer learning (Liu et al. 2020) with linear models, for which one encrypted product is enough.

The teacher encrypts a target for each shared row under its own key. The student fits those targets by least squares,
and sees only their correlation with each of its few directions.
"""

from collections.abc import Iterator

import numpy as np

from fedloom.crypto import bfv
from fedloom.data.table import Array
from fedloom.job.schema import Share
from fedloom.vertical.basis import Tensors, linear_model, projected, training_rows
from fedloom.vertical.fixed_point import Scaling
from fedloom.vertical.letters import Count, Encrypted, Key, MaskedSums, Products
from fedloom.vertical.linear import CALIBRATION_ROWS, Linear, standardised
from fedloom.vertical.method import Labels, Method, Round, Study
from fedloom.vertical.post import Post
from fedloom.vertical.regression import Regression


class Transfer(Linear):
    softness: Share = 0.25

    teaches = True
    leader_learns = f"the student's score for each test row and for up to {CALIBRATION_ROWS:,} training rows"
    helper_learns = "its own model, with the names of the classes and about how common each is"

    def rounds(self, post: Post, study: Study, state: Tensors, done: int) -> Iterator[Round]:
        state = self._teach(post, study, study.labels) if study.labels else self._learn(post, study)
        yield Round(state, is_last=True)

    def model(self, post: Post, study: Study, state: Tensors) -> Tensors:
        model = linear_model(state, state["weights"])
        return model | self.calibration(post, study, model)

    def for_one_party(self) -> Method:
        return Regression(l2=self.l2, rows_per_direction=self.rows_per_direction)

    def facts(self, state: Tensors) -> dict[str, int]:
        return super().facts(state) if state["weights"].any() else {}

    def _teach(self, post: Post, study: Study, labels: Labels) -> Tensors:
        (student,), secret = post.helpers, bfv.SecretKey()
        basis, targets = self._targets(study, labels)
        scaling = _scaling(len(targets), post.receive(student, Count).count)
        post.send(student, Key(secret.public))
        post.send(student, Encrypted(scaling.encrypt(bfv.PublicKey(secret.public), standardised(targets))))
        products = post.receive(student, Products).vectors[: labels.outputs]
        post.send(student, MaskedSums(np.array([secret.sums(own, scaling.repeats) for own in products])))
        return basis | {"weights": np.zeros((basis["axes"].shape[1], labels.outputs))}

    def _targets(self, study: Study, labels: Labels) -> tuple[Tensors, Array]:
        """The teacher's own model, from all its labelled rows, softens each label, or stands in where there is none."""
        known = study.own[is_known := labels.is_known(labels.own)]
        basis, columns = self.basis(known, study.own), labels.columns(labels.own[is_known])
        weights = training_rows(basis, known).T @ (columns - columns.mean(0)) / len(known)
        guesses = projected(basis, study.shared) @ weights + columns.mean(0)
        softened = (1 - self.softness) * labels.columns(labels.shared) + self.softness * guesses
        return basis, np.where(labels.is_known(labels.shared)[:, None], softened, guesses)

    def _learn(self, post: Post, study: Study) -> Tensors:
        basis = self.basis(study.shared, study.own)
        inputs = training_rows(basis, study.shared)
        post.send(post.leader, Count(inputs.shape[1]))
        scaling, key = _scaling(*inputs.shape), bfv.PublicKey(post.receive(post.leader, Key).key)
        matrix, targets = scaling.matrix(inputs), post.receive(post.leader, Encrypted).vectors
        products, offsets = zip(*(matrix.times(own, key, is_hidden=True) for own in targets), strict=True)
        post.send(post.leader, Products(list(products)))
        return basis | {"weights": scaling.means(post.receive(post.leader, MaskedSums).sums, offsets)}


def _scaling(rows: int, directions: int) -> Scaling:
    return Scaling(rows, 1, bfv.best_repeats(rows, directions))
