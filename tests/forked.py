"""Runs Python in a process of its own that has imported the large libraries already, but nothing of fedloom."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["torch", "pyarrow.parquet", "pandas", "matplotlib.figure", "scipy.stats", "sklearn"])


class Forked:
    """Like subprocess.Popen for `python -m fedloom ARGUMENTS`, or `python SCRIPT.py`. Output is appended to files."""

    def __init__(self, arguments, stdout, stderr, cwd=None, env=None):
        place = os.fspath(cwd or Path.cwd()), dict(os.environ if env is None else env)
        self._process = _CONTEXT.Process(target=_main, args=(list(map(str, arguments)), stdout, stderr, *place))
        self._process.start()
        self.kill = self._process.kill

    def send_signal(self, number):
        os.kill(self._process.pid, number)

    def wait(self, seconds=250):
        self._process.join(seconds)
        if self._process.is_alive():
            self.kill()
            raise TimeoutError
        return self._process.exitcode


def command(*arguments, **options):
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "out"), Path(folder, "errors")
        status = Forked(arguments, *files, **options).wait()
        return subprocess.CompletedProcess(arguments, status, *(file.read_text() for file in files))


def _main(arguments, stdout, stderr, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate((stdout, stderr), 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND), number)
    multiprocessing.current_process().name = "MainProcess"
    if arguments[0].endswith(".py"):
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        sys.argv = ["fedloom", *arguments]
        runpy.run_module("fedloom", run_name="__main__")
