"""The checks on the data: inputs that tell too much, and inputs that have shifted."""

from phenocourse.evaluation.wording import score
from phenocourse.reporting.blocks import Block, Section, Table, Text
from phenocourse.reporting.context import Context, number, percent


def checks(context: Context) -> Section:
    evaluation = context.evaluation
    blocks: list[Block] = []
    if lines := evaluation.lines("single_inputs"):
        rows = [
            [
                line["outcome"],
                line["input"],
                line["summary"],
                f"{'AUROC' if line['metric'] == 'auroc' else 'rank correlation'} "
                f"{score(line['score'], 2)}",
                "check it" if line["flagged"] else "no",
            ]
            for line in lines
        ]
        note = (
            "An input that nearly determines the outcome is often its result, or was recorded "
            "after it."
        )
        header = ["Outcome", "Input", "Summary", "By itself", "Flagged"]
        blocks.append(
            Table(
                "single-inputs",
                "The most telling single inputs "
                f"({' and '.join(dict.fromkeys(line['data'] for line in lines))})",
                header,
                rows,
                evaluation.table("single_inputs"),
                3,
                note,
            )
        )
    shifts = evaluation.lines("shifts")
    if moved := [line for line in shifts if line["flagged"]]:
        rows = [
            [
                line["input"],
                number(line["median_in_training"]),
                number(line["median"]),
                percent(line["measured_in_training"]),
                percent(line["measured"]),
            ]
            for line in moved
        ]
        header = [
            "Input",
            "Median in training",
            "Median here",
            "Measured in training",
            "Measured here",
        ]
        blocks.append(
            Table(
                "shifts",
                "Inputs that have shifted since training",
                header,
                rows,
                evaluation.table("shifts"),
            )
        )
    else:
        words = (
            f"None of the {len(shifts):,} inputs that were compared has shifted much since "
            "training."
        )
        blocks.append(
            Text(
                words
                if shifts
                else evaluation.skipped.get(
                    "shifts", "Skipped: there are too few people to compare."
                ),
                lead="Shift.",
            )
        )
    for name, count in evaluation.other_classes.items():
        blocks.append(
            Text(
                f"{context.privacy.text(count)} labels of {name} are classes unknown to the "
                "model, and count as none of its own."
            )
        )
    return Section("Checks", blocks)
