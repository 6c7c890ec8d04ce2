"""What makes two runs the same run, so that one may resume the other."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom import plugins
from fedloom.engine.assembly import Plan
from fedloom.errors import listed
from fedloom.job.loading import CODE_KEYS, DATA_KEYS, FILE_KEYS, dotted
from fedloom.job.schema import Deploy, Runtime
from fedloom.models import hub
from fedloom.runs.export import tensors_digest

_BUILT = "the model's layers or starting weights"
_ROOT_CAUSES = ("data.", "clients.", "model.name", "model.lora", "train.recipe")
# These change how long a run goes on, or where it runs, but not what a round computes.
_FREE_KEYS = {
    *DATA_KEYS,
    "rounds",
    "eval_every",
    "tensorboard",
    *FILE_KEYS,
    "data.lazy_images",
    "stop.target",
    "stop.patience",
    *(f"runtime.{key}" for key in Runtime.model_fields if key != "precision"),
    *(f"deploy.{key}" for key in Deploy.model_fields),
}


def lasting_settings(job: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in dotted(job) if not {key, ".".join(key.split(".")[:2])} & _FREE_KEYS}


def identity(plan: Plan) -> dict[str, Any]:
    settings = lasting_settings(plan.job_values())
    settings["the kind of run"] = "between sites" if plan.job.runtime.has_sites else "a simulation"
    for key in CODE_KEYS:  # files are known by their content, so a project may move
        if plugins.is_reference(settings.get(key, "")):
            settings[key] = Path(settings[key]).name
    name = settings["model.name"]
    settings["model.name"] = hub.without_folder(name)
    contents = plan.dataset.digests | plan.parts.code
    if hub.is_pretrained(name) or name == "lstm":
        contents[_BUILT] = tensors_digest(plan.work.module.state_dict())
    elif plan.parts.model is not None:
        layers = re.sub(r" at 0x\w+", "", repr(plan.work.module)).encode()
        contents[_BUILT] = tensors_digest(plan.work.module.state_dict()) + hashlib.sha256(layers).hexdigest()
    return json.loads(json.dumps({"settings": settings, "contents": contents}, default=repr))


def difference(stored: dict[str, Any], current: dict[str, Any], job: dict[str, Any]) -> str | None:
    """The first difference, in words. Changed files come first, since they move defaults too."""
    named = dict(dotted(job))
    before, now = stored["contents"], current["contents"]
    changed = [key for key in before if key in now and before[key] != now[key] and key != _BUILT]
    for key in changed:
        source = named.get(key) or named.get(f"{key}.name") or ""
        names = ", ".join(source) if isinstance(source, list) else source
        return f"{key}{f' ({names})' if names else ''} has changed since the checkpoint"
    # One change may move several defaults, so the keys that others follow come first.
    old, new = stored["settings"], current["settings"]
    keys = sorted(
        old | new, key=lambda key: (key.startswith("algorithm."), key != "seed", not key.startswith(_ROOT_CAUSES))
    )
    if changes := [
        f"{k} was {_shown(old.get(k))} and is now {_shown(new.get(k))}" for k in keys if old.get(k) != new.get(k)
    ]:
        return f"it holds another job: {listed(changes, 4)}"
    return next(
        (f"{key} changed since the checkpoint" for key in before | now if before.get(key) != now.get(key)), None
    )


def _shown(value: Any) -> str:
    return "unset" if value is None else json.dumps(value)
