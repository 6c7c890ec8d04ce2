"""The Python interface."""

import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import nn

from fedloom.algorithms.base import Algorithm
from fedloom.data.table import Array
from fedloom.engine.parts import Given
from fedloom.job.loading import load_job, naming_job
from fedloom.launch import launch
from fedloom.mpi_launch import mpi_place
from fedloom.progress import Display
from fedloom.runs.folder import RunFolder
from fedloom.tasks.features import RawFeatures
from fedloom.training.lesson import Loss, Step


@dataclass(frozen=True)
class Result:
    model: nn.Module = field(repr=False)  # takes rows in the form in which they were given
    history: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    summary: dict[str, Any]
    predict: Callable[[Any], Array] = field(repr=False)

    def __iter__(self) -> Any:
        return iter((self.model, self.history))


def run(
    job: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    train: Any = None,
    test: Any = None,
    model: Callable[..., nn.Module] | nn.Module | None = None,
    loss: Loss | None = None,
    step: Step | None = None,
    algorithm: Algorithm | type[Algorithm] | None = None,
    progress: bool = True,
) -> Result:
    """Trains a model. `model, history = fedloom.run(...)` unpacks the result.

    Args:
        job: A job file, or its content as a dict, whose keys may be dotted.
        out: The run folder. The same call again resumes. Without it nothing is kept on disk.
        overrides: Dotted keys that replace the job's, as `--set` does.
        train: A pair (inputs, labels) of arrays or tensors, a data frame or a torch data set; or a list or dict of
            these, one for each client.
        test: Rows to score, in the same form.
        model: A module to start from, or a function that makes one. It may take `input_shape` and `outputs`.
        loss: `loss(outputs, targets)` gives a batch's mean loss.
        step: `step(model, inputs, targets)` does, where the loss needs the model.
        algorithm: An algorithm of your own.
        progress: Whether to show progress.
    """
    source = {} if job is None else job
    changes = dict(overrides or {})
    # A name is what the job's own key takes.
    changes |= {key: value for key, value in (("model", model), ("algorithm", algorithm)) if isinstance(value, str)}
    changes |= {f"data.{k}": v for k, v in (("train", train), ("test", test)) if isinstance(v, str | os.PathLike)}
    objects = [None if isinstance(value, str | os.PathLike) else value for value in (train, test, model, algorithm)]
    with ExitStack() as stack:
        path = Path(out) if out is not None else Path(stack.enter_context(tempfile.TemporaryDirectory("-fedloom")))
        with naming_job(source):
            loaded = load_job(source, changes)
            if loaded.job.runtime.name is None and mpi_place()[1] > 1:
                loaded = load_job(source, changes | {"runtime.name": "mpi"})
            finished = launch(
                loaded,
                Given(*objects, loss=loss, step=step),  # type: ignore[arg-type, misc]
                RunFolder(path.expanduser(), is_kept=out is not None),
                stack.enter_context(Display(progress)),
            )
    predictor = finished.model
    untouched = isinstance(predictor.task.features, RawFeatures)
    return Result(predictor.network if untouched else predictor, finished.history, finished.summary, predictor.predict)
