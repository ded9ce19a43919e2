"""Features that give an outcome away, known by their names in any database."""

import re
from collections.abc import Callable, Sequence

_DEATH = (
    r"death|\bdied\b|\bdead\b(?! ?space)|deceased|mortality|vital status|autops|organ don"
    r"|\bexpired\b(?! (co2|gas|min|tid|vol))"
)
_END_OF_LIFE = (
    r"hospice|palliat|comfort (meas|care)|end of life"
    r"|\b(cmo|dnr)\b|(code|resuscitation) status|not resusc"
)
_VENTILATION = (
    r"\bvent\b|ventilat|tubat|\bett\b|\btrach(eo\w+)?\b|airway|\bpeep\b|end.expiratory|plateau"
    r"|tidal vol|minute vol|\b(tv|vt|vti|psv|pcv level|aprv|bipap|cpap|sbt|rsbi|paw|fspn|fio2)\b"
    r"|insp(iratory|\.)|pinsp|inspired (o2|oxygen|gas)|pressure (supp|contr)|spont(aneous)? r"
    r"|respiratory rate.{1,2}(set|total|spont)|expiratory ratio|apnea interval|cuff (pres|vol)"
    r"|o2 delivery|gas setting|required o2"
)
_DIALYSIS = (
    r"dialys|\bc ?v ?v ?h|\bc ?a ?v ?h|\bcrrt\b|\bsled\b|h(a?e)mofilt|ultrafilt|renal replace"
)
_ABOUT_VENTILATION = r"\bvent\b|ventilat|intubat|nivdurations"
_BY_OUTCOME = {
    _ABOUT_VENTILATION: _VENTILATION,
    r"dialys|\bc?rrt\b": _DIALYSIS,
    # A MEDS label could be anything, and is most often death.
    r"death|died|dead|mort|expire|surviv|^label$": _END_OF_LIFE,
}


def is_about_ventilation(outcomes: Sequence[str]) -> bool:
    return bool(re.search(_ABOUT_VENTILATION, _words(outcomes)))


def _words(outcomes: Sequence[str]) -> str:
    return " ".join(outcomes).replace("_", " ").lower()


def giving_away(outcomes: Sequence[str]) -> Callable[[str], object]:
    """Tells whether a name or word gives these outcomes away. Codes for death always do."""
    asked = _words(outcomes)
    patterns = [_DEATH, *(own for kind, own in _BY_OUTCOME.items() if re.search(kind, asked))]
    pattern = re.compile("|".join(patterns), re.IGNORECASE)
    return lambda name: pattern.search(name.replace("_", " "))
