"""The Python interface."""

import copy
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
from fedloom.errors import missing_extra
from fedloom.job.loading import load_job, naming_job
from fedloom.launch import launch, launch_parties
from fedloom.mpi_launch import mpi_place
from fedloom.progress import Display
from fedloom.runs import export
from fedloom.runs.folder import PARTY_FILE, RunFolder
from fedloom.tasks.features import RawFeatures
from fedloom.training.lesson import Loss, Step


@dataclass(frozen=True)
class Result:
    model: Any = field(repr=False)  # a module that takes rows in the form in which they were given; or a JointModel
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
            these, one for each client. For a job with parties, a dict with each party's data frame.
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
            given = Given(*objects, loss=loss, step=step)  # type: ignore[arg-type, misc]
            folder = RunFolder(path.expanduser(), is_kept=out is not None)
            display = stack.enter_context(Display(progress))
            if loaded.job.parties is not None:
                summary = launch_parties(loaded, given, folder, display)
                joint: Any = load(folder.model) if folder.model.exists() else None
                return Result(joint, folder.read_metrics(), summary, joint and joint.predict)
            if loaded.job.runtime.name is None and mpi_place()[1] > 1:
                loaded = load_job(source, changes | {"runtime.name": "mpi"})
            finished = launch(loaded, given, folder, display)
    predictor = finished.model
    untouched = isinstance(predictor.task.features, RawFeatures)
    return Result(predictor.network if untouched else predictor, finished.history, finished.summary, predictor.predict)


def load(
    folder: str | os.PathLike[str],
    *,
    model: Callable[..., nn.Module] | nn.Module | None = None,
    trust_code: bool = False,
    overrides: Mapping[str, Any] | None = None,
) -> Any:
    """Opens a finished model: a Predictor, or for a job with parties a JointModel.

    Args:
        folder: A run folder, or its `model/` folder, wherever that now is.
        model: The module, or the function that makes it, if it was passed from Python for training.
        trust_code: Run the code in the folder even though this account did not train with it.
        overrides: Keys for reading files, such as {"data.encoding": "cp1252"}.
    """
    for path in (own := Path(folder).expanduser()), own / "model":
        if (path / PARTY_FILE).exists() or any(path.glob(f"*/{PARTY_FILE}")):
            with missing_extra("vertical", "A model of parties"):
                from fedloom.vertical.joint_model import JointModel
            return JointModel(path, overrides)
    model = copy.deepcopy(model) if isinstance(model, nn.Module) else model
    return export.load(folder, model=model, trust_code=trust_code, overrides=overrides)
