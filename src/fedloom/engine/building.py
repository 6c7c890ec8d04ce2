"""Builds the job's model for a task: one by name, or the user's own."""

import copy
import inspect

from torch import nn

from fedloom import plugins
from fedloom.engine import defaults, fine_tuning, private_defaults
from fedloom.engine.parts import Parts, described
from fedloom.errors import FedloomError
from fedloom.job.loading import LoadedJob
from fedloom.job.settings import Part
from fedloom.models.catalog import architecture_of, call_factory, is_named
from fedloom.models.pretrained import Pretrained
from fedloom.models.recurrent import Lstm
from fedloom.tasks.task import Task


def build_model(loaded: LoadedJob, parts: Parts, task: Task, rows: int) -> tuple[nn.Module, Part]:
    part, own = parts.job.model or Part(name="auto"), parts.model
    shape, outputs = task.features.shape, task.target.outputs
    if own is None:
        if part.name == "auto":
            usual = defaults.model(task, rows)
            if parts.job.privacy.dp and usual["name"] == "mlp" and not part.parameters:
                usual = private_defaults.table_model(parts.job, rows)
            part = Part.model_validate(usual | part.parameters)
        architecture = loaded.configure("model", part, architecture_of(part.name))
        if isinstance(architecture, Pretrained):
            architecture = fine_tuning.suited(part.name, architecture, parts.job, task, parts.algorithm, rows)
        elif isinstance(architecture, Lstm):
            architecture = architecture.suited(task.name)
        if parts.job.privacy.dp and "norm" not in part.parameters and getattr(architecture, "norm", "") == "batch":
            architecture = architecture.model_copy(update={"norm": "group"})
        return architecture.build_for(part.name, task.need), described(part.name, architecture)
    if isinstance(own, nn.Module):
        return copy.deepcopy(own).cpu().float(), Part(name=f"python:{type(own).__name__}")
    if not callable(own):
        raise FedloomError("model should be a torch.nn.Module, or a function or class that makes one.")
    parameters = (
        {} if is_named(part.name) else loaded.parameters("model", part, list(inspect.signature(own).parameters))
    )
    from_file = plugins.is_reference(part.name) and getattr(own, "__module__", "").startswith(plugins.MODULE_PREFIX)
    name = part.name if from_file else f"python:{getattr(own, '__name__', type(own).__name__)}"
    return call_factory(own, parameters, shape, outputs).cpu().float(), Part(name=name, **parameters)
