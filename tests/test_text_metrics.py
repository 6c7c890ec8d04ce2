import itertools

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer

from fedloom.tasks.examples import Examples, Ragged
from fedloom.tasks.text import metrics
from fedloom.tasks.text.segmenting import words_of

PIECES = ["the", "The", "a", "cat", "cat,", "sat", "on", "mat.", "café", "naïve", "£20", "3.5", "don't", "-", "µm"]
sentences = st.lists(st.sampled_from(PIECES), max_size=12).map(" ".join)
references = st.lists(sentences, min_size=1, max_size=3)


@given(sentences, references)
def test_rouge_agrees_with_rouge_score(predicted, golds):
    wanted = RougeScorer(["rouge1", "rouge2", "rougeL"]).score_multi(golds, predicted)
    assert metrics.rouge_scores(predicted, golds) == pytest.approx([own.fmeasure for own in wanted.values()])


@given(st.lists(st.tuples(sentences, sentences, sentences), min_size=1, max_size=6))
def test_summed_bleu_counts_give_sacrebleus_corpus_score(rows):
    predicted, *golds = zip(*rows, strict=True)
    counts = np.sum([metrics.bleu_counts(own, rest) for own, *rest in rows], axis=0)
    assert metrics.bleu(counts) == pytest.approx(sacrebleu.corpus_bleu(predicted, golds).score / 100)


@pytest.mark.parametrize(
    ("predicted", "golds", "wanted"),
    [
        ("The  Denver Broncos!", ["Panthers", "denver broncos"], (1, 1)),
        ("an apple a day", ["apple pie", "day"], (0, 2 / 3)),
        ("go go go", ["go go stop now"], (0, 4 / 7)),
        ("U.S.-made", ["USmade"], (1, 1)),
        ("theatre", ["atre"], (0, 0)),
        ("£20", ["20"], (0, 0)),
        ("", [], (1, 1)),
        ("x", [], (0, 0)),
        ("", ["x", "the"], (0, 0)),
    ],
)
def test_squads_rules_by_hand(predicted, golds, wanted):
    assert metrics.answer_scores(predicted, golds) == pytest.approx(wanted)


def test_other_scripts_are_scored_too():
    assert metrics.rouge_scores("кот спит", ["Кот ест"]) == [0.5, 0, 0.5]
    assert metrics.rouge_scores("我爱猫", ["我爱狗"]) == pytest.approx([2 / 3, 1 / 2, 2 / 3])
    assert metrics.answer_scores("北京市", ["北京"]) == (0, 0.8)
    own, gold = "今天的天气很好啊", "今天的天气不好啊"
    wanted = sacrebleu.corpus_bleu([own], [[gold]], tokenize="zh").score
    assert 100 * metrics.bleu(metrics.bleu_counts(own, [gold])) == pytest.approx(wanted) and wanted > 40


def test_fednlps_rouge_by_hand():
    # Two words in common; precision 2/3 and recall 2/4.
    assert metrics.fednlp_rouge("a b C", ["a c b d"]) == pytest.approx(2.44 * (2 / 3) * 0.5 / (0.5 + 1.44 * 2 / 3))


@pytest.mark.parametrize(
    ("tags", "wanted"),
    [
        ("B-PER I-PER O B-LOC", {("PER", 0, 1), ("LOC", 3, 3)}),
        ("O I-PER I-PER I-LOC", {("PER", 1, 2), ("LOC", 3, 3)}),
        ("B-PER B-PER I-PER", {("PER", 0, 0), ("PER", 1, 2)}),
        ("S-X B-X E-X I-X U-X B-X L-X", {("X", 0, 0), ("X", 1, 2), ("X", 3, 3), ("X", 4, 4), ("X", 5, 6)}),
        ("B-creative-work I-creative-work", {("creative-work", 0, 1)}),
        ("PER PER O LOC", {("PER", 0, 1), ("LOC", 3, 3)}),
    ],
)
def test_entities_by_hand(tags, wanted):
    assert metrics.entities(tags.split()) == wanted


def test_entities_meet_conllevals_definition_on_every_short_sentence():
    for tags in itertools.product(["O", "B-a", "I-a", "B-b", "I-b"], repeat=5):
        padded = ["O", *tags, "O"]
        wanted = {
            (kind, first - 1, last - 1)
            for kind in "ab"
            for first, last in itertools.combinations_with_replacement(range(1, 6), 2)
            if padded[first].endswith(kind)
            and (padded[first][0] == "B" or not padded[first - 1].endswith(kind))
            and set(padded[first + 1 : last + 1]) <= {f"I-{kind}"}
            and padded[last + 1] != f"I-{kind}"
        }
        assert metrics.entities(tags) == wanted


def test_words_in_several_scripts():
    assert words_of("Don\N{RIGHT SINGLE QUOTATION MARK}t stop,\u200e ok?") == ["Don't", "stop", ",", "ok", "?"]
    assert words_of("東京でiPhone15を") == ["東", "京", "で", "iPhone15", "を"]
    assert words_of("हिन्दी भाषा") == ["हिन्दी", "भाषा"]
    assert words_of("น้ำดี") == ["น้", "ำ", "ดี"]


@given(st.lists(st.integers(1, 40), min_size=1, max_size=150), st.integers(1, 9), st.booleans())
def test_batches_by_length_hold_each_piece_once_and_pad_no_more(lengths, size, by_token):
    inputs = Ragged.of([[7] * length for length in lengths])
    examples = Examples(inputs, inputs if by_token else np.zeros(len(lengths)))
    batches = np.array_split(np.arange(len(lengths)), -(-len(lengths) // size))
    groups = examples.regrouped(batches, np.random.default_rng(0))
    assert sorted(np.concatenate(groups)) == list(range(len(lengths))) and len(groups) <= len(batches)
    assert all((inputs.padded(group, 0) == 7).sum(1).tolist() == [lengths[i] for i in group] for group in groups)
    spans = sorted((min(own := inputs.lengths(group)), max(own)) for group in groups)
    assert all(low[1] <= high[0] for low, high in itertools.pairwise(spans))
