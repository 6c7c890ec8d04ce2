"""`fedloom align`: the job that its arguments stand for."""

import re
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError


def job_of(arguments: list[str]) -> str | dict[str, Any]:
    """A job file; or a file for each party, as PARTY=FILE or named after the file."""
    if len(arguments) == 1 and arguments[0].endswith(".toml"):
        return arguments[0]
    parties = {}
    for argument in arguments:
        name, _, path = argument.partition("=")
        if not path or Path(argument).exists():
            name, path = party_name(argument), argument
        if name in parties:
            raise FedloomError(f"Two files are named {name}. Give each as PARTY=FILE.")
        parties[name] = {"train": path}
    return {"parties": parties}


def party_name(path: str) -> str:
    return re.sub(r"[^\w-]+", "-", Path(path).name.partition(".")[0])
