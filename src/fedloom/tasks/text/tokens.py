"""How texts become ids: through a pretrained tokenizer, or through a vocabulary that the owners have counted."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from fedloom.models.transformer import PADDING, SECOND_TEXT
from fedloom.tasks.text.segmenting import entry, traits, words_of

Ids = list[Any]  # of numbers, or of a tuple of numbers for each token
_TEXTS_AT_ONCE = 1000
_TOKEN_CHARACTERS = 8  # so much of a text for each token is usually enough to fill the model's input


class Frame(NamedTuple):
    """The special tokens around one text, or around two."""

    before: Ids
    between: Ids
    after: Ids
    second: int = 0  # added to the ids of the second text, where the model tells the two apart

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)

    def around(self, first: Ids, second: Ids = ()) -> Ids:  # type: ignore[assignment]
        rest = [*second, *self.after]
        return [*self.before, *first, *self.between, *([own + self.second for own in rest] if self.second else rest)]


@dataclass(frozen=True)
class Subwords:
    columns: list[str]
    max_length: int
    mean_length: int  # about how many tokens a training row has
    is_foreign: bool  # most letters are not English ones, which decides the default model
    tokenizer: Annotated[Any, Field(exclude=True)] = field(default=None, compare=False, repr=False)
    kind: Literal["subwords"] = "subwords"
    padding: ClassVar[int] = PADDING

    @property
    def shape(self) -> list[int]:
        return [len(self.tokenizer)]

    @property
    def unknown(self) -> int:
        tokenizer = self.tokenizer
        return next(own for own in (tokenizer.unk_token_id, tokenizer.eos_token_id, 0) if own is not None)

    @property
    def start(self) -> Ids:
        """What a language model reads before a text."""
        tokenizer = self.tokenizer
        return [own for own in (tokenizer.bos_token_id, tokenizer.eos_token_id, self.unknown) if own is not None][:1]

    @property
    def end(self) -> Ids:
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    @cached_property
    def special(self) -> list[int]:
        return sorted(self.tokenizer.all_special_ids)

    @property
    def digest(self) -> str:
        return hashlib.sha256(repr(sorted(self.tokenizer.get_vocab().items())).encode()).hexdigest()

    def frame(self, texts: int, of_target: bool = False) -> Frame:
        key = "text_target" if of_target else "text"
        sample = self.tokenizer(
            **{key: "a"}, **{"text_pair": "a"} if texts == 2 else {}, return_special_tokens_mask=True
        )
        parts: list[Ids] = [[]]
        for own, is_special in zip(sample["input_ids"], sample["special_tokens_mask"], strict=True):
            parts = [*parts[:-1], [*parts[-1], own]] if is_special else [*parts, []]
        between = [own for part in parts[1:-1] for own in part]
        return Frame(parts[0], between, parts[-1], SECOND_TEXT * any(sample.get("token_type_ids", ())))

    def ids(self, texts: Sequence[str], most: int | None = None, of_target: bool = False) -> list[Ids]:
        """With `most`, a longer text gets more ids than that, but maybe not all of its own."""
        key = "text_target" if of_target else "text"
        if most is None:
            return self._called(key, texts)["input_ids"]
        ids = self._called(key, [text[: _TOKEN_CHARACTERS * most] for text in texts])["input_ids"]
        # The cut may have fallen within the tokens that count, as after a long run of spaces.
        again = [i for i, own in enumerate(ids) if len(own) < most + 8 and len(texts[i]) > _TOKEN_CHARACTERS * most]
        for index, own in zip(again, self._called(key, [texts[i] for i in again])["input_ids"], strict=True):
            ids[index] = own
        return ids

    def ids_with_offsets(self, texts: Sequence[str]) -> list[tuple[Ids, list[tuple[int, int]]]]:
        found = self._called("text", texts, return_offsets_mapping=True)
        return list(zip(found["input_ids"], found["offset_mapping"], strict=True))

    def ids_of_words(self, words: Sequence[str]) -> list[Ids]:
        """A word that gives no sub-word, such as a direction mark, is read as unknown."""
        found = self._called("text", [[word] for word in words], is_split_into_words=True)
        return [own or [self.unknown] for own in found["input_ids"]]

    def text(self, ids: Sequence[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True).strip()

    def _called(self, key: str, texts: Sequence[Any], **options: bool) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {"input_ids": [], "offset_mapping": []}
        # A user's "[SEP]" or "</s>" is text, not an order to the model.
        options |= {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        options |= {"return_attention_mask": False, "return_token_type_ids": False}
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            for name, values in self.tokenizer(**{key: list(texts[start : start + _TEXTS_AT_ONCE])}, **options).items():
                found[name] += values
        return found


@dataclass(frozen=True)
class Words:
    """Ids 0 to 3 are padding, unknown, start and end. With `has_traits`, each word has three more ids after its own."""

    columns: list[str]
    max_length: int
    mean_length: int  # about how many tokens a training row has
    vocabulary: list[str]
    has_traits: bool
    kind: Literal["words"] = "words"
    padding: ClassVar[int] = 0
    special: ClassVar[list[int]] = [0, 1, 2, 3]
    digest: ClassVar[str] = ""

    @property
    def shape(self) -> list[int]:
        return [len(self.special) + len(self.vocabulary)]

    @property
    def unknown(self) -> Any:
        return self._plain(1)

    @property
    def start(self) -> Ids:
        return [self._plain(2)]

    @property
    def end(self) -> Ids:
        return [self._plain(3)]

    @cached_property
    def numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.vocabulary, len(self.special))}

    def frame(self, texts: int, of_target: bool = False) -> Frame:
        return Frame([], self.end * (texts == 2), [])

    def ids(self, texts: Sequence[str], most: int | None = None, of_target: bool = False) -> list[Ids]:
        number = cache(self._number)
        return [list(map(number, words_of(text)[: most and most + 1])) for text in texts]

    def ids_of_words(self, words: Sequence[str]) -> list[Ids]:
        return [[self._number(word)] for word in words]

    def text(self, ids: Sequence[int]) -> str:
        return " ".join(self.vocabulary[own - len(self.special)] for own in ids if own >= len(self.special))

    def _number(self, word: str) -> Any:
        own = self.numbers.get(entry(word), 1)
        return (own, *(self.numbers.get(trait, 0) for trait in traits(word))) if self.has_traits else own

    def _plain(self, number: int) -> Any:
        return (number, 0, 0, 0) if self.has_traits else number


Tokens = Subwords | Words
