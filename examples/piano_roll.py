"""Fit a Deep Markov Model to Bach's chorales, and draw a piece that it makes up.

python examples/piano_roll.py jsb_chorales.json roll.png

The file maps "train" to pieces, each a list of steps with their MIDI notes.
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import phenocourse as pc

NOTES = np.arange(21, 109)

pieces = json.loads(Path(sys.argv[1]).read_text())["train"]
rolls = [np.array([np.isin(NOTES, step) for step in piece], float) for piece in pieces]
model = pc.DeepMarkov(32, width=128, annealing=2000, patience=15).fit(pc.Cohort.from_arrays(rolls))

figure = Figure((9, 5), layout="constrained")
drawn = {"Bach": rolls[0], "Sampled": model.sample(1, len(rolls[0])).to_arrays()[0]}
for ax, (title, roll) in zip(figure.subplots(2), drawn.items(), strict=True):
    ax.pcolormesh(np.arange(len(roll)), NOTES, roll.T, cmap="Greys")
    ax.set(title=title, ylabel="MIDI note", ylim=(40, 98))
figure.savefig(sys.argv[2])
