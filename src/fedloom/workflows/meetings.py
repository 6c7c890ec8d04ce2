"""`fedloom predict` and `evaluate` with a model of parties: on this machine, or by meeting the others."""

from collections.abc import Callable
from pathlib import Path

from fedloom.deploy.parties.joining import meet
from fedloom.deploy.site.joining import SiteOptions
from fedloom.errors import FedloomError
from fedloom.progress import Display
from fedloom.vertical.joint_model import JointModel
from fedloom.vertical.meeting import Answer, Purpose, who_learns_what
from fedloom.workflows.predictions import checked_output, write_columns


def consult(
    model: JointModel,
    folder: Path,
    purpose: Purpose,
    options: SiteOptions,
    confirm: Callable[[], bool] | None,
    out: Path | None = None,
) -> Answer:
    """Writes the predictions to `out`, if this machine gets any."""
    sources, (own, *others) = model.by_party(list(options.data)), model.parts
    gets_result = (model.student or model.parties[0]) in model.parts
    if purpose == "predict" and gets_result:
        checked_output(out, [*options.data, *(own.partition("=")[2] or own for own in options.data)])
    elif purpose == "predict" and model.student:
        raise FedloomError(f"The model belongs to {model.student}, which predicts with it alone.")
    elif out:
        raise FedloomError(f"Only {model.parties[0]} gets the predictions. Remove --out.")
    with Display(shown=True) as display:
        if others or (own == model.student and purpose == "predict"):
            if len(sources) > 1 and not (model.student and purpose == "predict"):
                display.say(who_learns_what(model.parts[own]))
            answer = model.answer(purpose, sources)
        else:
            query = model.query(own, purpose, sources.get(own, list(options.data)))
            answer = query.answer_alone() if query.can_answer_alone else meet(folder, query, options, display, confirm)
    if out and answer.columns:
        write_columns(out, answer.columns)
    return answer
