"""Command-line flags made from the dataclasses that declare the Python options."""

import csv
import inspect
import re
from collections.abc import Callable
from dataclasses import Field, fields
from functools import wraps
from typing import Annotated, Any, cast

import typer

from phenocourse.errors import InputError
from phenocourse.options import accepted_types, checked
from phenocourse.running.settings import Resources


def with_flags[Command: Callable[..., None]](
    without: str = "", **panels: type
) -> Callable[[Command], Command]:
    """Give a command's `**flags` a flag for each field; a name that two classes share gets one.

    Every such command also takes the flags of `Resources`.
    """

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
        declared: dict[str, dict[str, Field[Any]]] = {}
        for panel, holder in (panels | {"Resources": Resources}).items():
            for f in fields(holder):
                declared.setdefault(f.name, {})[panel] = f
        added = [_parameter(by_panel) for name, by_panel in declared.items() if name != without]

        @wraps(command)
        def running(**given: Any) -> None:
            from phenocourse.running.cluster import using
            from phenocourse.running.devices import gpu_for

            if given.get("device") == "gpu":
                # Fail before the data is read.
                gpu_for("gpu")
            resources = Resources(**checked(Resources(**chosen(Resources, given))))
            with using(resources):
                command(
                    **{name: value for name, value in given.items() if name not in vars(resources)}
                )

        running.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
        return cast(Command, running)

    return decorate


def chosen(holder: type, flags: dict[str, Any]) -> dict[str, Any]:
    """The options of `holder` that were given, as Python would take them."""
    return {
        f.name: _value(f, flags[f.name])
        for f in fields(holder)
        if flags.get(f.name) not in (None, [])
    }


def whole_numbers(text: str, flag: str) -> list[int]:
    """Such as 2-5,8."""
    spans = [
        re.fullmatch(r"\s*(\d{1,3})\s*(?:-\s*(\d{1,3})\s*)?", part) for part in text.split(",")
    ]
    if not all(span and int(span[1]) <= int(span[2] or span[1]) for span in spans):
        raise InputError(f"{flag} must look like 2-8,10,15, not {text!r}.")
    return [n for span in spans if span for n in range(int(span[1]), int(span[2] or span[1]) + 1)]


def number_or_auto(text: str | None) -> int | str | None:
    if text is None or text == "auto":
        return text
    if not (text.isdecimal() and int(text)):
        raise InputError(f"--subtypes must be 'auto' or a whole number from 1, not {text!r}.")
    return int(text)


def _parameter(by_panel: dict[str, Field[Any]]) -> inspect.Parameter:
    *_, (panel, declared) = by_panel.items()
    text, default = declared.metadata["help"], declared.default
    if len({f.metadata["help"] for f in by_panel.values()}) == 1 and "Scoring" in by_panel:
        panel = next(iter(by_panel))
    elif len(by_panel) > 1 and "Reading" not in by_panel:
        text = " ".join(
            f"{name}: {f.metadata['help']}" + (f" ({f.default})" if f.default is not None else "")
            for name, f in by_panel.items()
        )
        panel, default = " and ".join(by_panel), None
    elif len(by_panel) > 1:
        text = " ".join(dict.fromkeys(f.metadata["help"] for f in by_panel.values()))
    types = accepted_types(declared)
    name = (declared.metadata["flag"] or declared.name).replace("_", "-")
    kind: Any = list[str] if list in types else str if str in types else types[0]
    flag = typer.Option(
        f"--{name}/--no-{name}" if kind is bool else f"--{name}",
        help=text + (" Repeat it, or use commas." if list in types else ""),
        show_default=False if default is None else str(default),
        rich_help_panel=panel,
    )
    return inspect.Parameter(
        declared.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, flag],
    )


def _value(declared: Field[Any], given: Any) -> Any:
    types = accepted_types(declared)
    if list in types:
        # Quotes keep a name that has a comma in it whole.
        names = [name for line in csv.reader(given, skipinitialspace=True) for name in line if name]
        return "all" if names == ["all"] and str in types else names
    if int in types and str(given).removeprefix("-").isdecimal():
        return int(given)
    if dict in types and "=" in given:
        try:
            return {
                name.strip(): float(weight)
                for name, weight in (pair.rsplit("=", 1) for pair in given.split(","))
            }
        except ValueError as error:
            raise InputError(
                f"{declared.name} must look like death=2,reconstruction=0.5, not {given!r}."
            ) from error
    return given
