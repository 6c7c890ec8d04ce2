"""The base of every table of settings, and readable messages for mistakes in one."""

import itertools
from collections.abc import Mapping
from typing import Any, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from fedloom.errors import FedloomError, suggest


class Settings(BaseModel):
    """Frozen, so that no state can hide on an algorithm or a stage."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False, defer_build=True)

    def filled(self, **defaults: Any) -> Self:
        """A copy in which each key that is still unset takes its default."""
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) is None})


class Part(Settings):
    """Names something pluggable. Every other key is a parameter of that thing."""

    model_config = ConfigDict(extra="allow")
    name: str

    @model_validator(mode="before")
    @classmethod
    def _from_bare_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def parameters(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class JobError(FedloomError):
    """A mistake in the job. Whoever knows the job's file name puts it in front."""


def validate[S: BaseModel](kind: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    try:
        return kind.model_validate(dict(values))
    except ValidationError as error:
        problems = sorted(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
        raise JobError(_explain(kind, problems[0], prefix)) from None


def _explain(kind: type[BaseModel], problem: Mapping[str, Any], prefix: str) -> str:
    # Pydantic's location also holds the names of union branches; only fields belong in the key.
    path: list[str] = []
    owner: type[BaseModel] | None = kind
    names = iter(problem["loc"])
    for name in names:
        if owner is None or name not in owner.model_fields:
            break
        path.append(name)
        annotation = owner.model_fields[name].annotation
        if (owner := _table_type(annotation)) is None and (named := _type_of_named_tables(annotation)):
            path, owner = path + list(itertools.islice(names, 1)), named
    key = ".".join(filter(None, [prefix, *path]))
    if problem["type"] == "extra_forbidden" and owner is not None:
        unknown = str(problem["loc"][-1])
        elsewhere = [known for known in _dotted_keys(kind) if known.endswith(f".{unknown}") or known == unknown]
        hint = f"Did you mean {elsewhere[0]!r}?" if elsewhere else suggest(unknown, owner.model_fields, "keys")
        return f"unknown key {f'{key}.{unknown}'.lstrip('.')!r}. {hint}"
    if problem["type"] == "missing":
        return f"{key} is missing. Add it."
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}".removeprefix(": ")
    wanted = "should be a table" if problem["type"] == "model_type" else problem["msg"].removeprefix("Input ")
    return f"{key} = {problem['input']!r}: {wanted}."


def _table_type(annotation: Any) -> type[BaseModel] | None:
    for option in (annotation, *get_args(annotation)):
        if isinstance(option, type) and issubclass(option, BaseModel):
            return option
    return None


def _type_of_named_tables(annotation: Any) -> type[BaseModel] | None:
    return next((_table_type(own) for own in get_args(annotation) if get_origin(own) is dict), None)


def _dotted_keys(kind: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in kind.model_fields.items():
        table = _table_type(field.annotation)
        keys += [f"{name}.{key}" for key in _dotted_keys(table)] if table else [name]
    return keys
