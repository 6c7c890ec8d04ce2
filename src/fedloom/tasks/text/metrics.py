"""The field's rules for comparing a predicted text or tagging with the right one."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import Any

from fedloom.tasks.text.segmenting import UNSPACED, pattern

BLEU_COUNTS = 10
_TAG = re.compile(r"([BIESLUM])(?:[-_](.+))?")
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(a|an|the)\b")
# rouge-score's words, and those of the scripts that it would drop whole.
_ROUGE_WORD = rf"[a-z0-9]+|{UNSPACED}\p{{M}}*|(?:[\p{{L}}--\p{{Latin}}--\p{{Common}}--{UNSPACED}]\p{{M}}*)+"
_FEDNLP_BETA = 1.2

Entity = tuple[str, int, int]  # its type, first word and last word


def marks_entities(tags: Sequence[str]) -> bool:
    """Whether these are BIO, IOBES or BILOU tags, not such as parts of speech."""
    return "O" in tags or all(_TAG.fullmatch(tag) for tag in tags)


def split_tag(tag: str) -> tuple[str, str]:
    """Its place in the entity, and the entity's type. A bare type, as in IO tagging, continues an entity."""
    if tag == "O":
        return "O", ""
    return (found[1], found[2] or "entity") if (found := _TAG.fullmatch(tag)) else ("I", tag)


def entities(tags: Sequence[str]) -> set[Entity]:
    """As conlleval finds them: an I after O, after an end or after another type opens a new entity."""
    found, start, current = set(), 0, ""
    for index, (place, kind) in enumerate(map(split_tag, [*tags, "O"])):
        if current and (kind != current or place in "BSU"):
            found.add((current, start, index - 1))
            current = ""
        if kind and not current:
            start, current = index, kind
        if place in "ELSU":
            found.add((current, start, index))
            current = ""
    return found


def answer_scores(predicted: str, answers: Sequence[str]) -> tuple[float, float]:
    """SQuAD's exact match and F1, each against the answer that suits it best. No answers means that none is right."""
    own, golds = _answer_words(predicted), [words for words in map(_answer_words, answers) if words] or [[]]
    return float(own in golds), max(_overlap(own, gold) if own and gold else float(own == gold) for gold in golds)


def rouge_scores(predicted: str, references: Sequence[str]) -> list[float]:
    """ROUGE-1, ROUGE-2 and ROUGE-L as rouge-score's F1 without stemming, each against its best reference."""
    own, *golds = (pattern(_ROUGE_WORD).findall(text.lower()) for text in (predicted, *references))
    return [
        max(_overlap(own, gold) for gold in golds),
        max(_overlap(_pairs(own), _pairs(gold)) for gold in golds),
        max(2 * _common_subsequence(own, gold) / max(1, len(own) + len(gold)) for gold in golds),
    ]


def fednlp_rouge(predicted: str, references: Sequence[str]) -> float:
    """ROUGE-L as FedNLP takes it from COCO captions: cased, cut at spaces, and leaning to recall."""
    own, *golds = (text.split(" ") for text in (predicted, *references))
    common = [_common_subsequence(own, gold) for gold in golds]
    precision, recall = max(common) / len(own), max(n / len(gold) for n, gold in zip(common, golds, strict=True))
    return (1 + _FEDNLP_BETA**2) * precision * recall / (recall + _FEDNLP_BETA**2 * precision) if recall else 0.0


def bleu_counts(predicted: str, references: Sequence[str]) -> list[int]:
    """They add up over rows. Scripts without spaces are cut as sacrebleu advises."""
    text = references[0]
    is_unspaced = 2 * len(pattern(UNSPACED).findall(text)) > len(text.split())
    is_chinese = not pattern(rf"[{UNSPACED}--\p{{Han}}]").search(text)
    score = _bleu("13a" if not is_unspaced else "zh" if is_chinese else "char").sentence_score(predicted, references)
    return [*score.counts, *score.totals, score.sys_len, score.ref_len]


def bleu(counts: Sequence[float]) -> float:
    whole = [round(count) for count in counts]
    return _bleu("13a").compute_bleu(whole[:4], whole[4:8], *whole[8:], smooth_method="exp").score / 100


@cache
def _bleu(tokenizer: str) -> Any:
    from sacrebleu.metrics.bleu import BLEU

    return BLEU(tokenize=tokenizer, effective_order=True)


def _answer_words(text: str) -> list[str]:
    plain = _ARTICLES.sub(" ", text.lower().translate(_PUNCTUATION))
    if 2 * len(pattern(UNSPACED).findall(plain)) > len(plain):  # by characters, as MLQA scores Chinese
        return pattern(rf"{UNSPACED}|[^\s\p{{P}}{UNSPACED}]+").findall(plain)
    return plain.split()


def _overlap(own: Sequence[Any], gold: Sequence[Any]) -> float:
    return 2 * (Counter(own) & Counter(gold)).total() / max(1, len(own) + len(gold))


def _pairs(words: Sequence[str]) -> list[tuple[str, str]]:
    return list(zip(words, words[1:], strict=False))  # noqa: RUF007


def _common_subsequence(own: Sequence[str], gold: Sequence[str]) -> int:
    """Its length. A row of the usual table is kept as the bits of one integer."""
    places: dict[str, int] = {}
    for index, word in enumerate(gold):
        places[word] = places.get(word, 0) | 1 << index
    row = full = (1 << len(gold)) - 1
    for word in own:
        matched = row & places.get(word, 0)
        row = ((row + matched) | (row - matched)) & full
    return len(gold) - row.bit_count()
