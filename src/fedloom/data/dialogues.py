"""Gives each row of a dialogue the turns that came before it."""

import numpy as np

from fedloom.data.reading import HISTORY, Options, is_id_name
from fedloom.data.table import Lists, Table
from fedloom.data.text_roles import TextColumns
from fedloom.job.schema import Data

_MOST_TURNS = 32  # more than a model reads, and it keeps a long chat from filling the memory


def with_history(table: Table, options: Options) -> Table:
    """Rows that name no dialogue each open one."""
    name = options.settings.dialogue
    if table.find(HISTORY) or not (name or (options.task == "seq2seq" and HISTORY in options.inputs)):
        return table
    histories: list[list[str]] = [[] for _ in range(len(table))]
    if name and table.find(name):
        sources, targets = _utterances(table, options, name)
        dialogues = table.text(name).codes.tolist()
        said: dict[int, list[str]] = {}
        for row in _in_order(table):
            turns = said.setdefault(dialogues[row], []) if dialogues[row] >= 0 else []
            if turns[-1:] != [sources[row]]:  # where pairs overlap, the source is the reply of the row before
                turns.append(sources[row])
            histories[row] = turns[-_MOST_TURNS - 1 : -1]
            turns += filter(None, [targets[row]])
    return table.replacing(HISTORY, Lists.of(histories))


def _utterances(table: Table, options: Options, dialogue: str) -> tuple[list[str], list[str]]:
    source, target = options.only_input, options.label
    if not (source and target):
        free = [name for name in table.columns if not is_id_name(name) and name != table.find(dialogue)]
        given = Data(input=[found] if source and (found := table.find(source)) else None, label=target)
        inputs, target = TextColumns(given, table, free).roles("seq2seq")
        source = source or inputs[-1]
    return table.texts(source), table.texts(target) if target and table.find(target) else [""] * len(table)


def _in_order(table: Table) -> list[int]:
    """By a column that numbers the turns, or else as the rows stand."""
    for name in filter(table.find, ("turn", "turn_id", "turn_index", "turn_number")):
        if all(map(str.isdecimal, turns := table.texts(name))):
            return np.argsort(list(map(int, turns)), kind="stable").tolist()
    return list(range(len(table)))
