"""Opens the parts of a pretrained model, named `hf:NAME_OR_FOLDER`, with one clear message for each way to fail."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedloom.errors import FedloomError, missing_extra

PREFIX = "hf:"


def is_pretrained(name: str) -> bool:
    return name.startswith(PREFIX)


def without_folder(name: str) -> str:
    """A model in a folder is known by its weights, so that the folder may move, and need not be told to others."""
    path = Path(name.removeprefix(PREFIX))
    return f"{PREFIX}./{path.name}" if is_pretrained(name) and path.is_absolute() else name


def library() -> Any:
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would not survive the workers' fork
    with missing_extra("nlp", "A Hugging Face model"):
        import transformers
    return transformers


@contextmanager
def quietly() -> Iterator[None]:
    """The library reports every new head and unused weight, all of which are expected here."""
    logging = library().logging
    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


def open_part(auto_class: str, name: str, trust_code: bool = False, **options: Any) -> Any:
    """`auto_class` is such as "AutoTokenizer". Weights are read from safetensors only, never from a pickle."""
    source = name.removeprefix(PREFIX)
    if Path(source).is_absolute() and not (Path(source) / "config.json").is_file():
        raise FedloomError(f"{source} is not a model's folder, since it holds no config.json. Check model.name.")
    options |= {"use_safetensors": True} if auto_class.startswith("AutoModel") else {}
    with quietly():
        try:
            return getattr(library(), auto_class).from_pretrained(source, trust_remote_code=trust_code, **options)
        except Exception as error:  # the library and its HTTP client have dozens of kinds
            raise FedloomError(_explained(name, " ".join(str(error).split()))) from error


def _explained(name: str, problem: str) -> str:
    if "trust_remote_code" in problem:
        return (
            f"{name} comes with code of its own, which is never run unasked. Read it, then set "
            "model.trust_remote_code = true, or pass --trust-code to evaluate and predict."
        )
    if "model.safetensors" in problem:
        return (
            f"{name} has no weights in safetensors, and a pickle is never opened. Convert them, and name that folder."
        )
    if any(sign in problem.lower() for sign in ("connect", "offline", "timed out")):
        return (
            f"Cannot download {name}: there is no network, and no copy in the cache. "
            'Fetch it elsewhere with "hf download", and name its folder as hf:FOLDER.'
        )
    if Path(name.removeprefix(PREFIX)).is_absolute():
        return f"{name} is not a model that transformers can read. ({problem[:300]})"
    return f"Cannot open {name}. Check the name or folder, and set HF_TOKEN if it is private. ({problem[:300]})"


def image_settings(name: str) -> dict[str, Any]:
    """Read as plain values: most of the library's image processors need torchvision."""
    try:
        return library().ImageProcessingMixin.get_image_processor_dict(name.removeprefix(PREFIX))[0]
    except OSError as error:
        raise FedloomError(f"{name} has no preprocessor_config.json, which says how to scale images.") from error
