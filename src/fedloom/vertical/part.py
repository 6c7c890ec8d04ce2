"""A party's part of a finished model, and its place in a `model/` folder."""

import dataclasses
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import TypeAdapter

from fedloom.errors import FedloomError
from fedloom.job.schema import Data
from fedloom.job.settings import Part, validate
from fedloom.runs.folder import FORMAT, PARTY_FILE, as_json
from fedloom.storage import write_atomically, writing
from fedloom.tasks.targets import Classes
from fedloom.vertical.basis import Tensors
from fedloom.vertical.columns import Columns
from fedloom.vertical.holding import Target
from fedloom.vertical.method import Method
from fedloom.vertical.plan import METHODS

TARGET: TypeAdapter[Target] = TypeAdapter(Target)
_WEIGHTS = "model.safetensors"
_LASTING_KEYS = {"encoding", "decimal", "day_first", "missing", "id"}


@dataclass(frozen=True)
class ModelPart:
    run: str  # with the rounds: all parts of one model have the same
    party: str
    parties: list[str]
    algorithm: dict[str, Any]
    reading: dict[str, Any]
    columns: Columns
    target: Target | None  # at the label holder, and at a student
    tensors: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)

    @staticmethod
    def lasting_reading(data: Data) -> dict[str, Any]:
        return data.model_dump(include=_LASTING_KEYS, exclude_none=True)

    @property
    def method(self) -> Method:
        part = Part.model_validate(self.algorithm)
        return validate(METHODS[part.name], part.parameters, "algorithm")

    def data(self, changes: dict[str, Any]) -> Data:
        """How the party's new rows are read."""
        roles: dict[str, Any] = {"input": self.columns.names, "categorical": self.columns.category_names}
        if self.target:
            task = "tabular-classification" if isinstance(self.target, Classes) else "tabular-regression"
            roles |= {"label": self.target.column, "task": task}
        return validate(Data, self.reading | roles | changes, "data")

    @property
    def digest(self) -> str:
        return hashlib.sha256(_encoded(self.tensors)).hexdigest()

    def save(self, model: Path) -> None:
        with writing(folder := model / self.party):
            folder.mkdir(parents=True, exist_ok=True)
        config = {"format": FORMAT, **TypeAdapter(ModelPart).dump_python(self, exclude={"tensors"})}
        write_atomically(folder / _WEIGHTS, [_encoded(self.tensors)])
        write_atomically(folder / PARTY_FILE, [as_json(config, indent=1)])


def load_parts(model: Path) -> dict[str, ModelPart]:
    """Those that the folder has, or the one that it is."""
    parts = {}
    try:
        for file in sorted([*model.glob(PARTY_FILE), *model.glob(f"*/{PARTY_FILE}")]):
            if (config := json.loads(file.read_bytes()))["format"] > FORMAT:
                raise FedloomError(f"{model} has format {config['format']}, newer than this fedloom reads. Upgrade it.")
            part = TypeAdapter(ModelPart).validate_python(config)
            parts[part.party] = dataclasses.replace(part, tensors=safetensors.numpy.load_file(file.with_name(_WEIGHTS)))
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise FedloomError(f"{model} is damaged or is not a fedloom model: {str(error)[:200]}") from None
    return parts


def _encoded(tensors: Tensors) -> bytes:
    return safetensors.numpy.save({name: np.ascontiguousarray(own) for name, own in tensors.items()})
