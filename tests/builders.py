"""Small algorithms and data, built in memory."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

import domainbed_icrm as icrm
from domainbed_icrm import registry
from domainbed_icrm.adapt.base import working_copy
from domainbed_icrm.data.environment import ArrayEnvironment, Split
from domainbed_icrm.domains import for_training
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.evaluation.scenario import Stage
from domainbed_icrm.evaluation.scenarios import Other, Usual
from domainbed_icrm.foreign.predictors import as_predictor
from domainbed_icrm.train.experiment import Experiment

SHAPE = (1, 20, 20)
CLASSES = 3
SMALL = {
    "preset": "quick",
    "n_layer": 2,
    "n_embd": 16,
    "context_length": 7,
    "context_sizes": [0, 4],
    "batch_size": 8,
    "support_size": 8,
    "tent_steps": 2,
    "cotta_views": 2,
}


def build(name, shape=SHAPE, seed=0, domains=3, **chosen):
    hparams = icrm.default_hparams(name, "RotatedDigits", **SMALL | chosen)
    torch.manual_seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    return taught(icrm.get_algorithm_class(name)(shape, CLASSES, domains, hparams), shape)


def taught(algorithm, shape):
    """As a job leaves one whose adapter learns from the training domains."""
    if getattr(algorithm, "adapter_class", None) and algorithm.adapter_class.learns:
        source = [
            (x, y, torch.full_like(y, e)) for e, (x, y) in enumerate(minibatches(shape=shape))
        ]
        model, hparams = working_copy(algorithm.network), {"adapter_search": False}
        algorithm.learnt, _ = algorithm.adapter_class.learn(model, hparams, source, [])
    return algorithm


def adapted(model, name, shape=SHAPE, **settings):
    """With some source, if the adapter needs one."""
    if registry.find("adapter", name).load().learns:
        x, y = inputs(60, 99, shape), np.arange(60) % 2
        settings["source"] = icrm.Domains.from_arrays(x, y, np.arange(60) // 20)
    return icrm.adapt(model, name, **settings)


def inputs(n, seed=0, shape=SHAPE):
    return torch.randn(n, *shape, generator=torch.Generator().manual_seed(seed))


def labels(n, seed=0):
    return torch.randint(CLASSES, (n,), generator=torch.Generator().manual_seed(seed))


def minibatches(seed=0, envs=3, size=8, shape=SHAPE, dtype=torch.float32):
    return [
        ((inputs(size, 10 * seed + env, shape) + env).to(dtype), labels(size, 10 * seed + env))
        for env in range(envs)
    ]


def trained(name, steps=3, shape=SHAPE, **chosen):
    algorithm = build(name, shape, **chosen)
    for step in range(steps):
        algorithm.update(minibatches(step, shape=shape))
    return taught(algorithm, shape)


def split_of(x, y=None, name="env"):
    y = labels(len(x)) if y is None else y
    return Split.whole(ArrayEnvironment(name, "test", x.numpy(), y.numpy()))


def drawing_on(other):
    """The scenario and the spare splits that take each context from `other`."""
    return (None, []) if other is None else (Other(), [other])


def plan_blocks(split, sizes, trial_seed, other=None):
    """The blocks that the evaluator scores. A context's rows are those of its own split."""
    scenario, spare = drawing_on(other)
    for block in (scenario or Usual()).plan(Stage([split], trial_seed, spare), sizes):
        yield replace(block, context=block.context - len(split) * len(spare))


def all_logits(algorithm, split, sizes, other=None, **options):
    """[sizes, examples, classes] from the evaluator."""
    evaluator = Evaluator(as_predictor(algorithm, split.env.rows.shape[1:]), **options)
    [score] = evaluator.score_all([split], sizes, *drawing_on(other), keep_logits=True)
    return torch.from_numpy(score.logits)


def experiment_of(data, name, chosen, **seeds):
    return Experiment(registry.algorithm(name), data.source, data.source.options | chosen, **seeds)


def data_of(experiment):
    return for_training(
        experiment.source, experiment.hparams(), experiment.holdout, experiment.seed
    )


def same(first, second):
    """Exact equality of nested tensors and plain values."""
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return first == second


def patients(n_sites=6, each=30, seed=0):
    """Each hospital shifts `pressure` by an offset of its own. `dose` is an amount to predict."""
    rng, n = np.random.default_rng(seed), n_sites * each
    site, ill = np.arange(n) % n_sites, rng.integers(2, size=n)
    columns = {
        "hospital": [f"h{number}" for number in site],
        "age": rng.uniform(30, 80, n),
        "pressure": 120 + 15 * ill + rng.normal(0, 15, n_sites)[site] + rng.normal(0, 3, n),
        "ward": rng.choice(["north", "south", "east"], n),
        "outcome": np.where(ill, "ill", "well"),
    }
    return pd.DataFrame(columns | {"dose": 1000 + 3 * columns["age"] + rng.normal(0, 2, n)})


def of_patients(frame, label="outcome", **options):
    options = {"features": ["age", "pressure", "ward"]} | options
    task = {"task": "regression"} if label == "dose" else {}
    return icrm.Domains.from_frame(frame, label, "hospital", **task | options)
