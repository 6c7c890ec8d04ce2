"""Word vectors as text: GloVe's format, or word2vec's and fastText's with their first line of counts."""

import math
from collections.abc import Collection
from pathlib import Path

from fedloom.data.text_files import open_text
from fedloom.errors import FedloomError


def read_word_vectors(path: str, words: Collection[str]) -> tuple[int, dict[str, list[float]]]:
    """Their width, and the vectors of those lower-case `words` that the file has. Its first spelling counts."""
    if not Path(path).is_file():
        raise FedloomError(f"model.vectors: {path} does not exist. Paths are relative to the job file.")
    wanted, found, width = set(words), dict[str, list[float]](), 0
    with open_text(Path(path), None) as file:
        for number, line in enumerate(file, 1):
            if not line.strip() or (number == 1 and all(map(str.isdecimal, line.split())) and len(line.split()) == 2):
                continue
            width = width or len(line.split()) - 1
            if (word := line.split(maxsplit=1)[0].lower()) in wanted or not words:
                start, *values = line.rsplit(maxsplit=width)
                vector = _numbers(values)
                if not width or len(vector) != width:
                    raise FedloomError(
                        f"{path}, line {number}: should be a word and {width or 'its'} numbers. Mend it."
                    )
                if not words:
                    break
                if start.strip().lower() == word:  # else it is a phrase
                    found[word] = vector
                    wanted.remove(word)
    if not width:
        raise FedloomError(f"{path} holds no word vectors.")
    return width, found


def _numbers(values: list[str]) -> list[float]:
    try:
        return list(filter(math.isfinite, map(float, values)))
    except ValueError:
        return []
