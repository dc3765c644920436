"""Small algorithms and data, built in memory."""

import numpy as np
import torch

import domainbed_icrm as icrm
from domainbed_icrm.data.environment import ArrayEnvironment
from domainbed_icrm.data.splits import Split
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.methods.scoring import as_method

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
    return icrm.get_algorithm_class(name)(shape, CLASSES, domains, hparams)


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
    return algorithm


def split_of(x, y=None, name="env"):
    y = labels(len(x)) if y is None else y
    return Split.whole(ArrayEnvironment(name, "test", x.numpy(), y.numpy()))


def all_logits(algorithm, split, sizes, other=None, classes=CLASSES, **options):
    """[sizes, examples, classes] from the evaluator."""
    shape = split.env.rows.shape[1:]
    result = torch.full((len(sizes), len(split), classes), torch.nan)
    evaluator = Evaluator(as_method(algorithm, shape), **options)
    for block, logits in evaluator.logits(split, sizes, other):
        for (column, _), values in zip(block.columns, logits, strict=True):
            result[column, block.queries] = values.cpu()
    return result


def same(first, second):
    """Exact equality of nested tensors and plain values."""
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return first == second
