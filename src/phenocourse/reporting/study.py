"""`report`: the frame that every model's report shares."""

from numbers import Integral
from typing import Any

from phenocourse.cohort import Cohort
from phenocourse.core.input_validation import skip_input_checks
from phenocourse.errors import InputError
from phenocourse.evaluation.families import register_family
from phenocourse.evaluation.layout import as_timed
from phenocourse.evaluation.overlap import standing
from phenocourse.evaluation.result import Evaluation
from phenocourse.evaluation.scoring import check_model, evaluate
from phenocourse.evaluation.settings import SMALLEST_COUNT
from phenocourse.evaluation.wording import some_of
from phenocourse.files.disk import PathLike
from phenocourse.reporting.checks import checks
from phenocourse.reporting.context import Context
from phenocourse.reporting.document import Report, check_places
from phenocourse.reporting.families import family_pages
from phenocourse.reporting.findings import findings
from phenocourse.reporting.participants import participants
from phenocourse.reporting.performance import performance
from phenocourse.reporting.privacy import Privacy
from phenocourse.reporting.provenance import provenance
from phenocourse.reporting.subtype_pages import subtype_pages
from phenocourse.reporting.tripod import tripod


@skip_input_checks()
def report(
    model: Any,
    cohort: Cohort,
    path: PathLike | None = None,
    train: Cohort | None = None,
    *,
    evaluation: Evaluation | None = None,
    export: PathLike | None = None,
    min_count: int = SMALLEST_COUNT,
    repeats: int = 1,
    subtypes: Any = None,
    title: str | None = None,
    command: str | None = None,
    **options: Any,
) -> Report:
    """Write one HTML page, and with `export` a folder of its figures and tables.

    It evaluates the model with `options`, unless it is given the `evaluation` of this cohort.
    `repeats` are the splits behind each phenotype's stability. `subtypes` adds their section: it
    is what `subtype` gave, or its argument.
    """
    input_paths = [path for data in (cohort, train) for path in getattr(data, "input_paths", ())]
    check_places(path, export, input_paths)
    for name, value in (("min_count", min_count), ("repeats", repeats)):
        if not (isinstance(value, Integral) and int(value) >= 0):
            raise InputError(f"{name} must be a whole number from 0, not {value!r}.")
    check_model(model)
    model.require_fit()
    model.preparation_.shards(cohort, labelled=True)
    found = standing(model, cohort, train)
    if evaluation is None:
        evaluation = evaluate(model, cohort, train, **options)
    elif options:
        raise InputError(f"The evaluation is made already. Drop {', '.join(options)}.")
    elif not (isinstance(evaluation, Evaluation) and evaluation.is_of(model, cohort)):
        raise InputError(
            "evaluation is not of this model and cohort. Give the one that evaluate returned for "
            "them or, for the training cohort, that of cross_validate or hold_out."
        )
    privacy = Privacy(int(min_count))
    train = found.cohort if model.is_fitted_to(cohort) else train and as_timed(model, train)
    context = Context(
        model,
        found.cohort,
        found.data,
        train,
        privacy.evaluation(evaluation),
        privacy,
        repeats,
        command,
    )
    register_family(model, "reporting")
    family = family_pages(model, context)
    of_subtypes, subtype_sections = subtype_pages(context, subtypes)
    sections = [
        findings(context, [*family.findings, *of_subtypes]),
        participants(context),
        *family.results,
        *subtype_sections,
        *performance(context),
        checks(context),
        *family.methods,
        provenance(context),
        *([tripod(context, family)] if context.outcomes else []),
    ]
    predicted = some_of([task.name for task in model.tasks_], 3)
    usual = (
        f"Predicting {predicted} from patient records"
        if predicted
        else "Patterns in patient records"
    )
    page = Report(title or usual, family.description, evaluation.data, sections, input_paths)
    return page.written(path, export)
