"""From a survey of the owners' texts, and the job's model, to a text task."""

from typing import Any

from fedloom.errors import FedloomError
from fedloom.job.schema import Data
from fedloom.job.settings import JobError, Part, validate
from fedloom.models import hub
from fedloom.models.pretrained import default_name, fitting_config, open_tokenizer
from fedloom.models.recurrent import Lstm
from fedloom.tasks.holder import COMMON
from fedloom.tasks.statistics import Survey, common_words
from fedloom.tasks.targets import Classes
from fedloom.tasks.text.answering import Answering, Spans
from fedloom.tasks.text.base import TextTask
from fedloom.tasks.text.classification import TextClassification
from fedloom.tasks.text.generation import Generation, Texts
from fedloom.tasks.text.next_word import NextWord, NextWords
from fedloom.tasks.text.tagging import Tagging, Tags
from fedloom.tasks.text.tokens import Subwords, Tokens, Words

TEXT_TASK_TYPES: dict[str, type[TextTask]] = {
    "text-classification": TextClassification,
    "sequence-tagging": Tagging,
    "question-answering": Answering,
    "seq2seq": Generation,
    "language-modeling": NextWord,
}
_LENGTHS = {
    "text-classification": 256,
    "sequence-tagging": 256,
    "question-answering": 384,
    "seq2seq": 512,
    "language-modeling": 128,
}
_LONGEST_ANSWER, _LONGEST_OUTPUT, _BEAMS = 50, 128, 4
_TOKEN_BYTES = 4.5
_OWN_VOCABULARY = 30_000


def learn_text_task(survey: Survey, data: Data, target: Any, model: Part) -> TextTask:
    """`target` is the classes or the user's own, where the task has such."""
    layout, label = survey.layout, survey.layout.label.name
    rows, size, english, foreign, unanswered = survey.ask("text_counts").tolist()
    features, limit = _tokens(survey, data, model, round(size / rows / _TOKEN_BYTES), is_foreign=foreign > english)
    if layout.task == "sequence-tagging":
        assert isinstance(target, Classes)
        target = Tags(label, target.names)
    elif layout.task == "question-answering":
        target = Spans(label, data.max_target_length or _LONGEST_ANSWER, may_abstain=100 * unanswered > rows)
    elif layout.task == "seq2seq":
        length = _within("data.max_target_length", data.max_target_length, _LONGEST_OUTPUT, limit)
        target = Texts(label, length, data.beams or _BEAMS, data.prefix or "", layout.inputs[0].kind == "texts")
    elif layout.task == "language-modeling":
        target = NextWords(label)
    return TEXT_TASK_TYPES[layout.task](layout.task, features, target)


def tokenizer_of(model: Part, task: str, is_foreign: bool) -> Any:
    name, trust_code = _source(model, task, is_foreign)
    return open_tokenizer(name, task, trust_code)


def _source(model: Part, task: str, is_foreign: bool) -> tuple[str, bool]:
    """The model's name, and whether its own code may run."""
    name = default_name(task, is_foreign) if model.name == "auto" else model.name
    return name, model.parameters.get("trust_remote_code") is True


def _tokens(survey: Survey, data: Data, model: Part, mean_length: int, is_foreign: bool) -> tuple[Tokens, int | None]:
    """Also the most tokens that the model takes."""
    task, columns = survey.layout.task, [field.name for field in survey.layout.inputs]
    name, trust_code = _source(model, task, is_foreign)
    if hub.is_pretrained(name):
        config, tokenizer = fitting_config(name, task, trust_code), open_tokenizer(name, task, trust_code)
        positions = getattr(config, "max_position_embeddings", -1)
        limit = min(positions, tokenizer.model_max_length) if positions > 0 else None
        length = _within("data.max_length", data.max_length, _LENGTHS[task], limit)
        return Subwords(columns, length, mean_length, is_foreign, tokenizer), limit
    if task in ("question-answering", "seq2seq"):
        raise JobError(f"{task} needs a pretrained model. Set model.name to an hf: model, or leave it out.")
    if is_own := name.startswith("python:"):
        size = _OWN_VOCABULARY
    elif name == "lstm":
        size = validate(Lstm, model.parameters, "model").suited(task).vocabulary or 0
    else:
        raise JobError(f'model.name = "{name}" does not read text. Use "lstm" or an hf: model.')
    has_traits = not is_own and task != "language-modeling"
    counts = common_words(survey, has_traits)
    if not counts:
        raise FedloomError(
            f"No word is used {COMMON} times and by more than one client, so there is no vocabulary. "
            "Use more clients or rows, or an hf: model."
        )
    vocabulary = sorted(counts, key=lambda word: (-counts[word], word))[:size]
    length = data.max_length or (32 if task == "language-modeling" else _LENGTHS[task])
    return Words(columns, length, mean_length, vocabulary, has_traits), None


def _within(key: str, wanted: int | None, default: int, limit: int | None) -> int:
    if wanted and limit and wanted > limit:
        raise JobError(f"{key} = {wanted}, but the model takes at most {limit} tokens. Lower it.")
    return wanted or min(default, limit or default)
