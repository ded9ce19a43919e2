"""The steps of the commands that score a model."""

import csv
import re
import shlex
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import phenocourse as pc
from phenocourse.cli.flags import chosen
from phenocourse.cli.printing import note, print_evaluation
from phenocourse.errors import InputError
from phenocourse.evaluation.settings import Scoring
from phenocourse.options import checked, option
from phenocourse.reading_options import ReadOptions

if TYPE_CHECKING:
    from phenocourse.evaluation.result import Evaluation


@dataclass(frozen=True, kw_only=True)
class Splitting:
    test: str | None = option(
        None, "Share of the people to hold out, or with --split-by the sites' names; 0 for none."
    )
    folds: int | None = option(None, "Cross-validate, with this many folds.", least=2)
    split_by: str | None = option(None, "Hold out whole sites of this group or covariate.")
    latest: str | None = option(None, "Hold out the latest records by this group or covariate.")

    @classmethod
    def of(cls, flags: dict[str, Any]) -> Splitting:
        split = cls(**checked(cls(**chosen(cls, flags))))
        if split.folds and (split.test or split.latest):
            raise InputError("--folds holds everyone out in turn. Drop it, or --test and --latest.")
        if split.split_by and split.latest:
            raise InputError("Split by a site or by a date: give one of --split-by and --latest.")
        split.held()
        return split

    @property
    def is_asked(self) -> bool:
        return self != Splitting()

    def held(self) -> float | list[str]:
        """A share, or the names of sites."""
        if self.test is None:
            return 0.2
        if re.fullmatch(r"0|0?\.\d+", self.test):
            return float(self.test)
        if not self.split_by:
            raise InputError(f"--test must be a share such as 0.2, not {self.test!r}.")
        return [name.strip() for name in next(csv.reader([self.test], skipinitialspace=True))]

    def check(self, cohort: pc.Cohort, flags: dict[str, Any]) -> None:
        """Before any long work."""
        for name in filter(
            None, [self.split_by, self.latest, *chosen(Scoring, flags).get("subgroups", [])]
        ):
            cohort.column(name)
        if self.is_asked and self.held() and not self.folds:
            cohort.split(self.held(), by=self.split_by, latest=self.latest)

    def scored(self, model: Any, cohort: pc.Cohort, flags: dict[str, Any]) -> Evaluation:
        """Of copies of the model. Unasked, it cross-validates where a test set would be small."""
        from phenocourse.evaluation.validation import USUAL_FOLDS, needs_folds

        folds = self.folds or (not self.is_asked and needs_folds(model, cohort) and USUAL_FOLDS)
        options = chosen(Scoring, flags)
        with warnings.catch_warnings(action="ignore", category=pc.ConvergenceWarning):
            if folds:
                return pc.cross_validate(model, cohort, folds, by=self.split_by, **options)
            return pc.hold_out(
                model, cohort, self.held(), by=self.split_by, latest=self.latest, **options
            )


def score_itself(
    model: Any, cohort: pc.Cohort, split: Splitting, flags: dict[str, Any]
) -> Evaluation | None:
    """A cohort that is too small to part still gives its model."""
    if not split.held():
        return None
    note("Scoring copies of it on people that they were not fitted to (--test 0 skips this).")
    try:
        evaluation = split.scored(model, cohort, flags)
    except InputError as error:
        if split.is_asked or set(chosen(Scoring, flags)) - {"random_state"}:
            raise InputError(f"The model is saved, but not scored. {error}") from error
        note(f"Not scored on held-out people. {error}")
        return None
    print_evaluation(evaluation)
    print(
        "These people were held out from copies of the model. The saved one is fitted to everyone."
    )
    return evaluation


def scored(
    model: Any, cohort: pc.Cohort, train: pc.Cohort | None, flags: dict[str, Any]
) -> Evaluation:
    split = Splitting.of(flags)
    if not (split.is_asked and split.held()):
        return pc.evaluate(model, cohort, train, **chosen(Scoring, flags))
    if train is not None:
        raise InputError("A split fits copies of the model to parts of DATA. Drop it, or --train.")
    note("Fitting copies of the model to parts of this data, and scoring each on the rest.")
    return split.scored(model, cohort, flags)


def training_cohort(
    model: Any, train: Path | None, own: Path | None, records: Path | None, flags: dict[str, Any]
) -> pc.Cohort | None:
    """Its `own` table of records or, with none, that of the test data."""
    if train is None:
        if own:
            raise InputError("--train-records needs --train.")
        return None
    options = chosen(ReadOptions, flags) | {"split": model.reading_.get("options", {}).get("split")}
    is_saved = train.suffix == ".pcc"
    try:
        return (
            pc.read(train)
            if is_saved
            else pc.read(train, records=own or records, like=model, purpose="fit", **options)
        )
    except InputError as error:
        hint = " If it has a records table of its own, give that as --train-records." * (
            own is None
        )
        raise InputError(f"Reading --train: {error}{hint}") from error


def this_command() -> str:
    """Without the folders of absolute paths, which may name a user, or records' ids."""

    def short(before: str, word: str) -> str:
        flag, equals, value = word.partition("=") if word.startswith("--") else ("", "", word)
        if (flag or before) in ("--controls", "--root") and value:
            value = value if all("=" in entry for entry in next(csv.reader([value]))) else "IDS"
        return flag + equals + (Path(value).name if Path(value).is_absolute() else value)

    return shlex.join(["phenocourse", *map(short, sys.argv, sys.argv[1:], strict=False)])
