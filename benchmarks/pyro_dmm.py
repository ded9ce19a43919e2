"""The Deep Markov Model in Pyro, with a sample site a step, and padded batches."""

from itertools import pairwise

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from pyro.optim import ClippedAdam
from torch import nn
from torch.nn.functional import softplus
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

KEYS, LATENT, TRANSITION, EMISSION, MEMORY, BATCH = 88, 100, 200, 100, 600, 20


def layers(*sizes):
    parts = [part for pair in pairwise(sizes) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*parts[:-1])


class Chorales(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.proposal = (layers(LATENT, TRANSITION, LATENT) for _ in range(2))
        self.linear, self.spread = (nn.Linear(LATENT, LATENT) for _ in range(2))
        self.emission = layers(LATENT, EMISSION, EMISSION, KEYS)
        self.reader = nn.RNN(KEYS, MEMORY, nonlinearity="relu")
        self.combiner, self.posterior = nn.Linear(LATENT, MEMORY), nn.Linear(MEMORY, 2 * LATENT)

    def model(self, pieces):
        pyro.module("chorales", self)
        notes, lengths, z = (
            pad_sequence(pieces),
            torch.tensor(list(map(len, pieces))),
            torch.zeros(len(pieces), LATENT),
        )
        with pyro.plate("pieces", len(pieces)):
            for t in pyro.markov(range(len(notes))):
                gate, proposal, is_on = (
                    self.gate(z).sigmoid(),
                    self.proposal(z),
                    (t < lengths)[:, None],
                )
                move = dist.Normal(
                    (1 - gate) * self.linear(z) + gate * proposal,
                    softplus(self.spread(proposal.relu())),
                )
                z = pyro.sample(f"z{t}", move.mask(is_on).to_event(1))
                pyro.sample(
                    f"x{t}",
                    dist.Bernoulli(logits=self.emission(z)).mask(is_on).to_event(1),
                    obs=notes[t],
                )

    def guide(self, pieces):
        pyro.module("chorales", self)
        lengths, z = torch.tensor(list(map(len, pieces))), torch.zeros(len(pieces), LATENT)
        backwards = pack_padded_sequence(
            pad_sequence([own.flip(0) for own in pieces]), lengths, enforce_sorted=False
        )
        read = pad_packed_sequence(self.reader(backwards)[0])[0].unbind(1)
        ahead = pad_sequence(
            [own[:n].flip(0) for own, n in zip(read, lengths, strict=True)]
        ).unbind(0)
        with pyro.plate("pieces", len(pieces)):
            for t in pyro.markov(range(len(ahead))):
                mean, spread = self.posterior((self.combiner(z).tanh() + ahead[t]) / 2).chunk(2, 1)
                z = pyro.sample(
                    f"z{t}",
                    dist.Normal(mean, softplus(spread)).mask((t < lengths)[:, None]).to_event(1),
                )


def epoch_runner(pieces):
    pyro.enable_validation(False)
    network, rng = Chorales(), np.random.default_rng(0)
    tensors = [torch.tensor(own, dtype=torch.float32) for own in pieces]
    training = SVI(network.model, network.guide, ClippedAdam({"lr": 3e-4}), Trace_ELBO())

    def epoch():
        order = rng.permutation(len(tensors))
        for at in range(0, len(order), BATCH):
            training.step([tensors[k] for k in order[at : at + BATCH]])

    return epoch
