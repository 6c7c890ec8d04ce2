"""Makes the server's own files fit the training rows, or says why they do not."""

from fedloom import seeds
from fedloom.data import roles
from fedloom.data.table import HOLDER, Table, Text
from fedloom.errors import listed
from fedloom.job.schema import TEXT_TASKS, Data, Server
from fedloom.job.settings import JobError

UNLABELED = "server_unlabeled"
KEYS = {"server": "server.labeled", UNLABELED: "server.unlabeled"}  # by the name of the table


def fitted_to(data: Data, tables: dict[str, Table], server: Server) -> dict[str, Table]:
    """`data` has its roles assigned."""
    fitted = dict(tables)
    for name, table in tables.items():
        if name in KEYS:
            table = _with_inputs(table, data, KEYS[name])
        if name != UNLABELED and data.task == "image-classification" and not table.find(str(data.label)):
            table = _with_label(table, str(data.label))  # formats name the label in their own ways
        fitted[name] = table
    if server.unlabeled and server.unlabeled_rows:
        table = fitted[UNLABELED]
        if server.unlabeled_rows > len(table):
            raise JobError(
                f"server.unlabeled_rows = {server.unlabeled_rows}, but {table.name} has {len(table):,} rows. Lower it."
            )
        chosen = seeds.stream(data.split_seed or 0, UNLABELED).permutation(len(table))[: server.unlabeled_rows]
        chosen.sort()
        fitted[UNLABELED] = table.take(chosen)
    return fitted


def _with_inputs(table: Table, data: Data, key: str) -> Table:
    assert data.input
    names, glance = [name for name in table.columns if name != HOLDER], table.take(slice(1))
    images = [name for name in names if roles.holds_images(glance, name)]
    if not (lacking := [name for name in data.input if not table.find(name)]) and (
        data.task != "image-classification" or images
    ):
        return table
    texts = [name for name in names if isinstance(glance.columns[name], Text)]
    alike = images if data.task == "image-classification" else texts if data.task in TEXT_TASKS else []
    if len(data.input) == len(alike) == 1 and (images or len(names) == 1):
        return table.replacing(data.input[0], table.column(alike[0]))
    wanted = "images" if data.task == "image-classification" else f"the columns {listed(lacking)}"
    found = "images" if len(images) == 1 else f"the columns {listed(names)}"
    raise JobError(f"{key}: {table.name} holds {found}, but the task needs {wanted}. Name rows like the training rows.")


def _with_label(table: Table, label: str) -> Table:
    try:
        return table.replacing(label, table.column(roles.guess_label(table)))
    except roles.UnknownLabel:
        return table  # the missing column is then reported by its name
