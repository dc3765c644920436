"""Test data never trains a method of the host's or a plugin's, and its queries never meet."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import domainbed_icrm as icrm
from domainbed_icrm.foreign.predictors import as_predictor
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.runtime import state
from tests.builders import SHAPE, all_logits, build, inputs, same, split_of
from tests.forks import ALGORITHMS
from tests.helpers import train

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")),
]


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(400, 3)
        self.register_buffer("shift", torch.zeros(3))
        self.optimizer = torch.optim.Adam(self.parameters(), 0.1)
        self.memory, self.offset, self.array = [], 0.0, np.zeros(1)

    def predict(self, x):
        self.meddle(x)
        return (
            self.layer(x.flatten(1)) + self.shift + self.offset + len(self.memory) + self.array[0]
        )

    def meddle(self, x):
        pass


@torch.enable_grad()
def descend(self, x):
    self.layer(x.flatten(1)).square().sum().backward()
    self.optimizer.step()


MEDDLING = {
    "optimizer": descend,
    "behind autograd's back": lambda self, x: self.layer.bias.data.add_(x.mean()),
    "new storage": lambda self, x: setattr(self.layer.bias, "data", self.layer.bias + x.mean()),
    "new buffer": lambda self, x: setattr(self, "shift", self.shift + x.mean()),
    "new layer": lambda self, x: setattr(self, "layer", nn.Linear(400, 3).to(x.device)),
    "memory": lambda self, x: self.memory.append(x),
    "number": lambda self, x: setattr(self, "offset", self.offset + float(x.mean())),
    "array": lambda self, x: self.array.__iadd__(float(x.mean())),
    "freezing": lambda self, x: self.requires_grad_(False).train(),
    "its input": lambda self, x: x.mul_(2),
    "noise": lambda self, x: x.add_(torch.randn_like(x) + random.random() + np.random.rand()),  # noqa: NPY002
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("how", MEDDLING)
def test_whatever_predict_does_is_undone_after_each_query(how, device):
    algorithm = type("Meddler", (Plain,), {"meddle": MEDDLING[how]})().to(device)
    pristine, x = copy.deepcopy(algorithm), inputs(12)
    weights, before, chance = (
        list(algorithm.parameters()),
        state.capture(algorithm),
        state.random_state(),
    )
    logits = all_logits(algorithm, split_of(x), [0], batch_size=5)[0]
    assert same(state.capture(algorithm), before)
    assert same(state.random_state(), chance)
    assert all(a is b for a, b in zip(algorithm.parameters(), weights, strict=True))
    assert all(weight.requires_grad and weight.grad is None for weight in weights)
    assert torch.equal(x, inputs(12))
    alone = [all_logits(copy.deepcopy(pristine), split_of(row), [0])[0] for row in x.split(1)]
    assert_close(logits, torch.cat(alone), atol=1e-4, rtol=1e-4)


def test_a_plugins_method_is_put_back_between_blocks():
    class Drifting(ERM):
        uses_context = True

        def answer(self, queries, context, sizes, labels=None):
            starts.append(self.classifier.bias.clone())
            self.classifier.bias.data += context.mean()
            return super().answer(queries, context, sizes)

    starts, method = [], Drifting(SHAPE, 3, 3, build("ERM").hparams)
    all_logits(method, split_of(inputs(600)), [4])
    assert len(starts) == 3
    assert all(torch.equal(start, method.classifier.bias) for start in starts)


def test_a_job_ends_with_the_weights_that_it_would_have_without_adapting(fork, tmp_path):
    adapting = """
class Adapting(ERM):
    def predict(self, x):
        if not self.training:
            with torch.enable_grad():
                super().predict(torch.ones(1, 2)).sum().backward()
                self.optimizer.step()
        return super().predict(x)
"""
    fork({"algorithms.py": ALGORITHMS + adapting})
    for name in ("ERM", "Adapting"):
        train(tmp_path / name, name, "Debug2", "--checkpoint_freq", 1, backbone="mlp").ok()
    assert same(*(icrm.load(tmp_path / name, "last").state_dict() for name in ("ERM", "Adapting")))


def slightly(logits):
    return logits + 0.02 * logits.mean(0)


def only_row_three(logits):
    return logits + (torch.arange(len(logits)) == 3)[:, None].to(logits) * logits.mean(0)


def only_the_first_row(logits):
    return torch.cat([logits.mean(0, keepdim=True), logits[1:]])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("coarse", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize("leak", [slightly, only_row_three, only_the_first_row])
def test_queries_that_meet_are_caught_at_any_precision(leak, coarse, device):
    class Leaking(Plain):
        def predict(self, x):
            return leak(super().predict(x).float())

    algorithm, x = Leaking().to(device), inputs(16).to(device)
    with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=coarse):
        alone = torch.cat([algorithm.predict(row) for row in x.split(1)])
        assert torch.equal(as_predictor(algorithm, SHAPE).predict(x), alone)


def test_rounding_that_depends_on_the_batch_size_is_not_taken_for_a_leak():
    calls = []

    class Rounding(Plain):
        def predict(self, x):
            calls.append(len(x))
            return super().predict(x) * (1 + 1e-3 * (len(x) > 1))  # As another GPU kernel would.

    as_predictor(Rounding(), SHAPE).predict(inputs(64))
    assert len(calls) < 10
