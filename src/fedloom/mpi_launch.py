"""Whether mpiexec started this process. Importing mpi4py to ask would start MPI."""

import os


def mpi_place() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    for prefix in ("PMI", "OMPI_COMM_WORLD"):
        if f"{prefix}_SIZE" in os.environ:
            return int(os.environ.get(f"{prefix}_RANK", 0)), int(os.environ[f"{prefix}_SIZE"])
    return 0, 1
