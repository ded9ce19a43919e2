"""Baselines for a binary outcome with a competing event."""

import numpy as np
import polars as pl

import phenocourse as pc


def test_cox_predicts_death_and_not_discharge():
    rng, count = np.random.default_rng(0), 800
    severity, noise = rng.normal(size=(2, count))
    death, discharge = rng.exponential(40 / np.exp(severity)), rng.exponential(7, count)
    columns = {"x": severity, "z": noise, "los": np.minimum(death, discharge)}
    table = pl.DataFrame({"id": range(count), **columns, "died": death < discharge})
    cohort = pc.read(table, id="id", features=["x", "z"], follow_up="los", event="died", horizon=15)
    train, test = cohort[:500], cohort[500:]
    scores = pc.evaluate(pc.MultiPar(2).fit(train), test, train=train).tables["baselines"]
    (row,) = (row for row in scores.rows() if {"Cox on last values", "auroc"} <= set(row))
    _, cox_auroc = [cell for cell in row if isinstance(cell, float)][:2]
    assert cox_auroc > 0.7
