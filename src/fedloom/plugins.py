"""Users' own code, named in a job as `FILE.py:NAME`."""

import contextlib
import functools
import hashlib
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from fedloom.errors import FedloomError, blaming_user_code, is_library_file, suggest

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
    """Identifies code passed from Python, with the values that it captures, so that a resume can tell it changed."""
    return hashlib.sha256(_portrait(thing, depth=4).encode()).hexdigest()


def _portrait(thing: Any, depth: int) -> str:
    """Lists and sets are left out: they tend to be logs that the code itself fills."""
    if thing is None or isinstance(thing, bool | int | float | str | bytes):
        return repr(thing)
    if hasattr(thing, "tolist") and hasattr(thing, "shape") and not inspect.isclass(thing):
        return repr(thing.reshape(-1)[:1000].tolist())
    if not depth or isinstance(thing, list | set | ModuleType):
        return ""
    if isinstance(thing, functools.partial):
        thing = thing.func, thing.args, thing.keywords
    if isinstance(thing, tuple | dict):
        items = thing.items() if isinstance(thing, dict) else enumerate(thing)
        return repr([(_portrait(key, 1), _portrait(value, depth - 1)) for key, value in items])
    if not (inspect.isclass(thing) or inspect.isroutine(thing)):
        return _portrait(type(thing), depth) + _portrait(getattr(thing, "__dict__", None), depth)
    try:
        if is_library_file(inspect.getfile(thing)):
            return thing.__qualname__
        text = inspect.getsource(thing)
    except OSError, TypeError:  # typed at a prompt, or built in
        code = getattr(thing, "__code__", None)
        constants = [c for c in getattr(code, "co_consts", ()) if not inspect.iscode(c)]
        text = f"{thing.__qualname__} {getattr(code, 'co_code', b'')!r} {constants}"
    for function in filter(inspect.isfunction, vars(thing).values() if inspect.isclass(thing) else [thing]):
        with contextlib.suppress(ValueError):  # a name that is not bound yet
            captured = inspect.getclosurevars(function)
            values = {name: v for name, v in {**captured.nonlocals, **captured.globals}.items() if v is not thing}
            text += _portrait(dict(sorted(values.items())) | {"": function.__defaults__}, depth)
    return text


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
