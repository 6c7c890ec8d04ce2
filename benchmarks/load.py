"""Reads, splits and encodes one table in this process. Prints the seconds, and the growth of peak memory in MB."""

import re
import sys
import time
from pathlib import Path

from fedloom.data import delimited  # noqa: F401  (so that importing is not timed)
from fedloom.engine.dataset import load_dataset
from fedloom.engine.parts import Given, choose_parts
from fedloom.job.loading import load_job


def peak_megabytes() -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


parts = choose_parts(load_job({"data.train": sys.argv[1]}, {}), Given())
before, began = peak_megabytes(), time.perf_counter()
load_dataset(parts, Given())
print(time.perf_counter() - began, peak_megabytes() - before)
