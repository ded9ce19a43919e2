"""Options declared once, as dataclass fields, for validation, flags and saving."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import Field, field, fields
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

from phenocourse.errors import InputError, listing, suggestion

_WORDS = {
    int: "a whole number",
    float: "a number",
    str: "text",
    bool: "True or False",
    list: "a list of names",
    dict: "a mapping",
    NoneType: "None",
}


def option(
    default: Any,
    help: str,
    *,
    least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    choices: tuple[str, ...] = (),
    flag: str | None = None,
    parse: Callable[[str, Any], Any] | None = None,
) -> Any:
    """Declare a field with its help text, its permitted values and its flag.

    `parse(name, value)` replaces the usual checks: it turns what Python or a flag gives into JSON.
    """
    rules = {"least": least, "above": above, "below": below, "choices": choices, "parse": parse}
    return field(
        default=default,
        metadata={"help": help, "flag": flag, **rules},
    )


def as_texts(name: str, value: Any) -> list[str]:
    """For an option that takes ids or durations, one or several, as text or as numbers."""
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if isinstance(value, Mapping) or not all(
        isinstance(each, str | Real) and not isinstance(each, bool) for each in values
    ):
        raise InputError(f"{name} must be text or a number, or a list of them.")
    return [
        each.strip() if isinstance(each, str) else str(each).removesuffix(".0") for each in values
    ]


def accepted_types(declared: Field[Any]) -> list[Any]:
    """The plain types that a field's annotation allows."""
    union = get_args(declared.type) if isinstance(declared.type, UnionType) else [declared.type]
    return [get_origin(member) or member for member in union]


def check_names(holder: type, given: Iterable[str]) -> None:
    """Refuse a keyword that `holder` does not declare."""
    known = [declared.name for declared in fields(holder)]
    for name in given:
        if name not in known:
            raise InputError(f"There is no option {name!r}. {suggestion(name, known)}")


def checked(holder: Any) -> dict[str, Any]:
    """Validate a dataclass of options, and return them as JSON values."""
    return {
        declared.name: _checked_value(declared, getattr(holder, declared.name))
        for declared in fields(holder)
    }


def _checked_value(declared: Field[Any], value: Any) -> Any:
    types, rules = accepted_types(declared), declared.metadata

    def refuse(wanted: str) -> InputError:
        return InputError(f"{declared.name} must be {wanted}, not {value!r}.")

    if rules["parse"] and value is not None:
        return rules["parse"](declared.name, value)
    if value is None or isinstance(value, bool):
        if type(value) in types:
            return value
    elif isinstance(value, Real):
        if float in types or (int in types and isinstance(value, Integral)):
            number = float(value) if float in types else int(value)  # type: ignore[call-overload]
            if not math.isfinite(number):
                raise refuse("finite")
            if rules["least"] is not None and number < rules["least"]:
                raise refuse(f"at least {rules['least']}")
            if rules["above"] is not None and number <= rules["above"]:
                raise refuse(f"above {rules['above']}")
            if rules["below"] is not None and number >= rules["below"]:
                raise refuse(f"below {rules['below']}")
            return number
    elif isinstance(value, str):
        if rules["choices"] and value not in rules["choices"]:
            number_too = "a whole number or " * (int in types)
            raise refuse(f"{number_too}one of {listing(rules['choices'])}")
        if str in types:
            return value
        if list in types:
            return [value]
    elif isinstance(value, Mapping):
        if dict in types and all(
            isinstance(v, Real) and 0 <= float(v) < math.inf for v in value.values()
        ):
            return {str(name): float(number) for name, number in value.items()}
        if dict in types:
            raise refuse("a mapping of names to numbers of 0 or more")
    elif isinstance(value, Iterable) and list in types:
        names = list(value)
        if all(isinstance(name, str) for name in names):
            return [str(name) for name in names]
    raise refuse(" or ".join(_WORDS[accepted] for accepted in types))
