"""What a reader needs to repeat the work."""

import platform
import re
from dataclasses import fields
from importlib.metadata import version
from typing import Any

import phenocourse
from phenocourse.cohort.schema import names
from phenocourse.evaluation.settings import Scoring
from phenocourse.reporting.blocks import Block, Section, Table, Text
from phenocourse.reporting.context import Context

_LIBRARIES = ("jax", "numpy", "scipy", "scikit-learn", "polars", "matplotlib")


def provenance(context: Context) -> Section:
    model, evaluation, schema = context.model, context.evaluation, context.model.schema_
    libraries = ", ".join(f"{name} {version(name)}" for name in _LIBRARIES)
    seeds = (
        f"model {model.params_['random_state']}, evaluation {evaluation.options['random_state']}"
    )
    least = context.privacy.least
    rows = [
        [
            "Software",
            f"phenocourse {phenocourse.__version__}, Python {platform.python_version()}, "
            f"{libraries}",
        ],
        ["Model fitted with", f"phenocourse {model.version_}"],
        ["Settings", _listed(model.params_)],
        [
            "Reading",
            _listed(
                {"format": model.reading_.get("format", "arrays")}
                | model.reading_.get("options", {})
            ),
        ],
        ["Design", schema.design.describe(schema.time_unit)],
        ["Seeds", seeds.replace("None", "none (drawn afresh, so a repeat will differ)")],
        ["Training data, SHA-256", model.digest_],
        ["Its outcomes and covariates", model.labels_digest_ or "not in this model's file"],
        ["Scored data, SHA-256", evaluation.digest],
        ["Its outcomes and covariates", evaluation.source["labels"]],
        [
            "Small counts",
            f"Under {least} are hidden, and those beside them rounded."
            if least > 1
            else "Shown, as asked.",
        ],
    ]
    note = "The data's checksum is of the ids, times and measurements; Cohort.digest() gives it."
    blocks: list[Block] = [
        Table("provenance", "", ["Item", "Value"], rows, labels=2, note=note),
        Text("To repeat it", "heading"),
    ]
    if context.command:
        blocks.append(Text(_hide_rare_names(context.command, context), "code"))
    blocks += [
        Text("In Python, with your files in place of the capitals:", "note"),
        Text(_program(context), "code"),
    ]
    return Section("Provenance", blocks)


def _hide_rare_names(command: str, context: Context) -> str:
    """Replace the names of the features that the model omits as rare, where `command` has them."""
    if not context.model.retained_digest_:
        return command
    cohort = context.cohort if context.train is None else context.train
    for name in set(cohort.features) - set(names(context.model.schema_.features)):
        if name in command:
            command = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "RARE", command)
    return command


def _program(context: Context) -> str:
    model, evaluation = context.model, context.evaluation
    reading = _listed(model.reading_.get("options", {}))
    options = _listed(_changed(Scoring, evaluation.options))
    is_read = model.reading_.get("format", "arrays") != "arrays"
    source = (
        f"pc.read({_joined('DATA, records=RECORDS', reading)})"
        if is_read
        else "pc.Cohort.from_arrays(ARRAYS)"
    )
    settings = _listed(_changed(type(model), model.params_))
    fit = f"model = pc.{type(model).__name__}({settings}).fit(train)"
    how = context.cohort.details.get("apart from", {}).get(model.digest_)
    if context.data == "training":
        lines = [f"train = test = {source}", fit]
    elif how and "call" in how:
        lines = [f"train, test = {source}.{how['call']}", fit]
    else:
        test = (
            "pc.read(TEST_DATA, records=TEST_RECORDS, like=model)"
            if is_read
            else "pc.Cohort.from_arrays(TEST_ARRAYS)"
        )
        lines = [f"train = {source}", fit, f"test = {test}"]
    lines.append("# This fails if the data differs, or if it was filtered after reading.")
    # The reading options omit the rare features, without which the digest differs.
    if not (model.retained_digest_ and "features" in model.reading_.get("options", {})):
        lines.append(f"assert train.digest().startswith({model.digest_[:12]!r})")
    lines.append(f"assert test.digest().startswith({evaluation.source['cohort'][:12]!r})")
    train = "train=train" * (context.train is not None and context.data != "training")
    call = evaluation.source["call"] or f"evaluate({_joined('model, test', train)})"
    scoring = f"pc.{_joined(call[:-1], options)})"
    page = _joined(
        "model, test, 'report.html'",
        train,
        f"evaluation=evaluation, min_count={context.privacy.least}, repeats={context.repeats}",
    )
    return "\n".join(
        ["import phenocourse as pc", *lines, f"evaluation = {scoring}", f"pc.report({page})"]
    )


def _changed(holder: Any, values: dict[str, Any]) -> dict[str, Any]:
    return {
        f.name: values[f.name] for f in fields(holder) if values.get(f.name, f.default) != f.default
    }


def _listed(options: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in options.items())


def _joined(*parts: str) -> str:
    return ", ".join(filter(None, parts))
