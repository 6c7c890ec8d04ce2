"""`fedloom audit`: the membership test, on a finished model and two files."""

from typing import Any

from fedloom.engine.leaks import membership
from fedloom.errors import FedloomError
from fedloom.tasks.predictor import Predictor


def audit_model(model: Any, members: str, others: str) -> dict[str, float]:
    if not isinstance(model, Predictor):
        raise FedloomError("audit is for a model that one owner holds whole, not for one of parties.")
    groups = (model.task.encode(model.labelled(own)) for own in (members, others))
    if not (found := membership(model.network, model.task, *groups)):
        raise FedloomError(f"{members} and {others} have no class in common, so their rows cannot be compared.")
    return found
