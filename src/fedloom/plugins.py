"""Users' own code, named in a job as `FILE.py:NAME`."""

import hashlib
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from fedloom.errors import FedloomError, blaming_user_code, suggest

MODULE_PREFIX = "fedloom_plugin_"


def is_reference(name: str) -> bool:
    return name.rpartition(":")[0].endswith(".py")


def load(reference: str, with_neighbours: bool = True) -> Any:
    """The function or class that a `FILE.py:NAME` reference points to. It may import the files beside it."""
    if not is_reference(reference):
        raise FedloomError(f"{reference}: write FILE.py:NAME.")
    file, _, name = reference.rpartition(":")
    module = _import(Path(file), with_neighbours)
    if not callable(getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise FedloomError(f"{file} defines no function or class {name!r}. {suggest(name, defined, 'names')}")
    return getattr(module, name)


def file_digest(reference: str) -> str:
    return hashlib.sha256(Path(reference.rpartition(":")[0]).read_bytes()).hexdigest()


def code_digest(thing: object) -> str:
    """Identifies a function, class or callable object passed from Python, so that a resume can tell it changed."""
    code: Any = thing if inspect.isclass(thing) or inspect.isroutine(thing) else type(thing)
    try:
        text = inspect.getsource(code)
    except (OSError, TypeError):  # typed at a prompt, or built in
        compiled = getattr(code, "__code__", None)
        constants = [c for c in getattr(compiled, "co_consts", ()) if not inspect.iscode(c)]
        text = f"{code.__qualname__} {getattr(compiled, 'co_code', b'')!r} {constants}"
    return hashlib.sha256(text.encode()).hexdigest()


def _import(path: Path, with_neighbours: bool) -> ModuleType:
    if not path.is_file():
        raise FedloomError(f"The plug-in file {path} does not exist. Paths are relative to the job file.")
    source = path.read_bytes()
    # Named by content, so an edited file is loaded afresh and a moved one keeps its records' names.
    name = MODULE_PREFIX + hashlib.sha256(source).hexdigest()[:16]
    if name in sys.modules:
        return sys.modules[name]
    try:
        code = compile(source, path, "exec")
    except SyntaxError as error:
        raise FedloomError(f"{path}, line {error.lineno}: {error.msg}") from error
    if with_neighbours and str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        with blaming_user_code():
            exec(code, vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
