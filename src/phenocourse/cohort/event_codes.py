"""Decoding an event column: which of its values mean censoring, and which are kinds of event."""

import re
from dataclasses import dataclass, replace

import numpy as np

from phenocourse.cohort.built import Column, Ledger
from phenocourse.cohort.clock import SECONDS_IN
from phenocourse.cohort.schema import Variable
from phenocourse.errors import InputError, listing
from phenocourse.files.names import fold, is_among

NO_CENSORING = "none"
DEATH_NAME = re.compile("died|death|dead|deceased|expire|mortality")
_STAY_NAME = re.compile(
    r"^(icu|hosp(ital)?)?los(days?|hours?|hrs?|[dh])?$|lengthofstay|^stay|stay(days|hours|length)?$"
    "|disch|^(icu|hosp(ital)?|inpatient)(stay)?(days|hours)$|(days|hours|time)in(hosp|icu)"
)
_IN_HOSPITAL_NAME = re.compile("(?<!post)(?<!outof)(?<!after)(hosp|icu|inpatient)")
_LEAVING_NAME = re.compile("disch|alive|home|surviv")
# As in 'days_after_discharge', where follow-up starts at the discharge.
_AFTER_NAME = re.compile("(after|since|from|post).*disch")
# Follow-up as short as this is that of a hospital stay, which most people leave alive.
_MAX_STAY_SECONDS, _MIN_DISCHARGED_SHARE = 21 * SECONDS_IN["days"], 0.6

_KIND_NAME = re.compile("kind|type|cause|reason|disch|dispo|exit|competing")
_CENSORED_NAME = re.compile("(is|was)?censored")
_CENSORING_NAME = re.compile(r"cens(or(ing)?)?(flag|ind(icator)?|status)?$")
_KIND_OF_WORD = {
    **dict.fromkeys(("alive", "living", "censored", "lost", "losttofollowup", "noevent"), 0),
    **dict.fromkeys(("dead", "died", "death", "deceased", "expired", "event"), 1),
    **dict.fromkeys(("discharged", "discharge", "dischargedalive"), 2),
}
# The share of the follow-up times that counts as the longest.
_TAIL_SHARE = 0.1


@dataclass(frozen=True)
class EventContext:
    """What is known about an event column, apart from its values.

    Attributes
    ----------
    follow_up : ndarray
        Each record's follow-up time.
    censor_code : str or None
        The value that means censored, or "none". If None, it is inferred.
    time_unit : str or None
        The unit of `follow_up`.
    follow_up_name : str
        The name of its column.
    died : ndarray or None
        Each record's value in a separate 0/1 column that is named for death.
    expected : Variable or None
        The event of the model that the data is read for.
    """

    follow_up: np.ndarray
    censor_code: str | None = None
    time_unit: str | None = None
    follow_up_name: str = ""
    died: np.ndarray | None = None
    expected: Variable | None = None

    @property
    def ends_at_discharge(self) -> bool:
        """Whether the follow-up is named as a length of stay."""
        key = fold(self.follow_up_name)
        return bool(_STAY_NAME.search(key) and not _AFTER_NAME.search(key))


def decode_event(column: Column, context: EventContext, ledger: Ledger) -> tuple[Column, str]:
    """Return the event, coded 0 for censored, and the `censor_code` that reads new data alike.

    The event is binary or, with several kinds, has a class for each. If the returned code is
    "none", a binary event's 0 is a competing event.
    """
    variable, values = column
    name = variable.name
    if variable.categories:
        values = _decode_words(variable, values, context.censor_code)
        # 'Alive' at the end of a hospital stay is a discharge.
        is_discharge = context.ends_at_discharge and not context.expected
        has_word = is_among("alive", variable.categories) and not (values > 1).any()
        default_code = NO_CENSORING if is_discharge and has_word else "0"
        return _build_event(name, values), fold(context.censor_code or default_code)
    codes = np.unique(values[~np.isnan(values)])
    if (codes % 1).any() or (codes < 0).any():
        raise InputError(
            f"The event {name!r} must be 0 (or no) where there was none, and otherwise "
            "1 (or yes), or a whole number for each kind of event."
        )
    is_binary_expected = context.expected is not None and not context.expected.categories
    censor_code = context.censor_code
    if censor_code in (None, "0") and is_binary_expected and list(codes) == [1, 2]:
        raise _build_ambiguity_error(name)
    if censor_code is None:
        censor_code = "0" if context.expected else _infer_censor_code(name, values, codes, context)
    if fold(censor_code) in ("0", NO_CENSORING):
        if fold(censor_code) == NO_CENSORING and 0 in codes and codes.max() > 1:
            raise InputError(
                f"censor_code is 'none', but the event {name!r} has the value 0. Number the kinds "
                "of event from 1."
            )
        if len(codes) > 1 and 0 not in codes:
            reason = "records whose event has no code for censoring, so that all its kinds compete"
            ledger.note(reason, np.count_nonzero(values > 0))
        return _build_event(name, values), fold(censor_code)
    if not censor_code.isdecimal():
        raise InputError(
            f"censor_code must be 'none' or a whole number, as the values of {name!r} are, not "
            f"{censor_code!r}."
        )
    # In ADaM, each positive CNSR is a reason for censoring.
    is_censored = values > 0 if fold(name) == "cnsr" else values == int(censor_code)
    kinds = np.unique(values[~is_censored & ~np.isnan(values)])
    if context.expected is None and not is_censored.any():
        raise InputError(
            f"censor_code is {censor_code}, which no record has in {name!r}. Choose from "
            f"{listing(codes.astype(int))}, or 'none'."
        )
    is_binary = is_binary_expected if context.expected else len(kinds) == 1
    if len(kinds) > 1 and (is_binary or 0 in kinds):
        raise InputError(
            f"The event {name!r} has the kinds {listing(kinds.astype(int))} beside censor_code "
            f"{censor_code}. Code it 0 for censored, and from 1 for each kind of event."
        )
    event_code = context.expected.event_code if context.expected else None
    if is_binary and len(kinds) and event_code not in (None, kinds[0]):
        raise InputError(
            f"The event {name!r} was coded {censor_code} for censored and {event_code} for the "
            f"event in training, and has {listing(codes.astype(int))} here. Set censor_code "
            "(--censor-code) to the value that means censored, or code it as in training."
        )
    ledger.note(f"records read as censored, as their event is {censor_code}", is_censored.sum())
    decoded = np.where(is_censored, 0, 1 if is_binary else values)
    event, labels = _build_event(name, np.where(np.isnan(values), np.nan, decoded))
    if is_binary and len(kinds):
        event_code = int(kinds[0])
    return (replace(event, event_code=event_code), labels), censor_code


def _infer_censor_code(
    name: str, values: np.ndarray, codes: np.ndarray, context: EventContext
) -> str:
    key = fold(name)
    if key == "cnsr":
        return "1"
    is_censoring_name = _CENSORED_NAME.fullmatch(key) or _CENSORING_NAME.search(key)
    if list(codes) == [0, 1] and not is_censoring_name and _is_stay_event(key, values, context):
        return NO_CENSORING
    if list(codes) == [1, 2]:
        is_first_death = context.died is not None and np.array_equal(
            context.died[~np.isnan(values)] == 1, values[~np.isnan(values)] == 1
        )
        is_stay = context.ends_at_discharge or _is_short_stay(values, context)
        if is_stay or is_first_death or _KIND_NAME.search(key):
            return NO_CENSORING
        raise _build_ambiguity_error(name)
    if list(codes) != [0, 1] or not is_censoring_name:
        return "0"
    # A column named 'cens' is coded either way in practice. A study's longest follow-up times
    # are mostly censored, so they must agree with what the name suggests.
    suggested = 1 if _CENSORED_NAME.fullmatch(key) else 0
    is_known = ~np.isnan(values + context.follow_up)
    times, is_suggested = context.follow_up[is_known], values[is_known] == suggested
    if len(times):
        tail_share = is_suggested[times >= np.quantile(times, 1 - _TAIL_SHARE)].mean()
        if tail_share > 0.5 and (suggested or tail_share > is_suggested.mean()):
            return str(suggested)
    raise InputError(
        f"The event {name!r} is named for censoring. Does 1 mean censored, or the event? Set "
        "censor_code (--censor-code) to 1 if 1 means censored, or to 0 if 1 means the event."
    )


def _is_stay_event(key: str, values: np.ndarray, context: EventContext) -> bool:
    """Return whether the 0/1 event with the folded name `key` can happen only before discharge."""
    if DEATH_NAME.search(key):
        return context.ends_at_discharge or bool(_IN_HOSPITAL_NAME.search(key))
    # Most stays end in discharge, so a rare 1 is another event.
    is_rare = np.nanmean(values) <= 1 - _MIN_DISCHARGED_SHARE
    return bool(context.ends_at_discharge and is_rare and not _LEAVING_NAME.search(key))


def _is_short_stay(values: np.ndarray, context: EventContext) -> bool:
    """Return whether most records end in a 2 within days. Deaths alone would seldom do that."""
    times = context.follow_up[(values == 2) & ~np.isnan(context.follow_up)]
    if context.time_unit is None or len(times) < _MIN_DISCHARGED_SHARE * np.sum(values > 0):
        return False
    return bool(np.median(times) * SECONDS_IN[context.time_unit] <= _MAX_STAY_SECONDS)


def _build_ambiguity_error(name: str) -> InputError:
    return InputError(
        f"The event {name!r} is coded 1 and 2. Does 1 mean censored and 2 the event, as in R's "
        "survival package, or are they two kinds of event, such as died and discharged? Set "
        "censor_code (--censor-code) to the value that means censored, or to 'none'."
    )


def _decode_words(variable: Variable, values: np.ndarray, censor_code: str | None) -> np.ndarray:
    """Map each word to a fixed kind, so that a record's kind does not depend on other records."""
    kind_of_word = _KIND_OF_WORD | ({fold(censor_code): 0} if censor_code else {})
    if unknown := [word for word in variable.categories if fold(word) not in kind_of_word]:
        raise InputError(
            f"The event {variable.name!r} holds {listing(unknown, 3)}. It must be 0 (or no) where "
            "there was none, and otherwise 1 (or yes), or a whole number for each kind of event."
        )
    kinds = np.array([*(kind_of_word[fold(word)] for word in variable.categories), np.nan])
    return kinds[np.nan_to_num(values, nan=-1).astype(int)]


def _build_event(name: str, kinds: np.ndarray) -> Column:
    codes = np.unique(kinds[~np.isnan(kinds)])
    if not (codes > 1).any():
        return Variable.numeric(name, kinds), kinds
    classes = np.union1d(codes, 0).astype(int)
    indices = np.where(np.isnan(kinds), np.nan, np.searchsorted(classes, kinds))
    return Variable(name, "categorical", tuple(map(str, classes))), indices
