"""Early stopping and calibration, from a pilot run that holds out whole domains.

A model is always surer of its own domains than it should be of a new one. The pilot shows after
how many steps, and at what temperature, it serves a new one best. The job then trains on them all:
from the pilot's weights, unless those have overfitted.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from domainbed_icrm import notices
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core.predictor import evaluating
from domainbed_icrm.core.records import Pilot
from domainbed_icrm.domains import Domains
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.foreign.predictors import WithoutContext
from domainbed_icrm.methods.base import Method
from domainbed_icrm.networks.layers import linear_head
from domainbed_icrm.runtime.state import preserve_state, seed_everything
from domainbed_icrm.train.experiment import Setup
from domainbed_icrm.train.trainers import Group
from domainbed_icrm.train.training import Training
from domainbed_icrm.train.unused import Watched

#: n training examples get this many steps times the root of n, but no fewer than are usual.
STEPS_PER_ROOT, USUAL_STEPS = 13, 500
#: A cycle of the rate takes this many to settle.
MIN_STEPS = 300
#: The pilot holds out one domain in so many.
HELD_OUT_OF = 4
#: A pilot is scored so many times, on so many examples of so many domains at most.
LOOKS, MAX_EXAMPLES, MAX_DOMAINS = 5, 1000, 20
#: The held-out loss is noisy, so it must have risen by this factor to cut the training short.
RISE = 1.05


def run_pilot(training: Training, heartbeat: Callable[[], object], progress: bool | None) -> Pilot:
    planned, least = _planned_steps(training)
    length = min(planned, max(least, planned // 2))
    looks = sorted({math.ceil(length * (number + 1) / LOOKS) for number in range(LOOKS)})
    found: Pilot = {"planned": planned, "steps": planned, "temperature": 1.0, "losses": []}
    data = _with_validation(training)
    if not data.validation():
        return found
    with notices.progress_bar("Pilot", length, show=progress) as bar:

        def between() -> None:
            heartbeat()
            bar.update()

        # A test-time method trains exactly as its base does.
        size = 0 if training.method.adapter_class else max(training.settings.context_sizes)
        try:
            pilot, outputs, targets = _run(training, data, looks, size, between)
        except DivergedError:  # The job itself then says at which step.
            return found
    if not len(targets):
        return found
    losses, temperatures = zip(
        *(training.method.task.calibrated(o, targets) for o in outputs), strict=True
    )
    best = len(looks) - 1
    if losses[-1] > RISE * min(losses):
        # A whole cycle's mean rate is half of its peak, so it takes twice the steps to get as far.
        found["steps"] = min(planned, max(least, 2 * looks[int(np.argmin(losses))]))
        best = min(best, int(np.searchsorted(looks, found["steps"])))
    if found["steps"] == planned:
        _copy_weights(pilot, training.algorithm)
        found["steps"] = min(planned, max(least, planned - length))
    return found | {
        "temperature": temperatures[best],
        "losses": [round(loss, 4) for loss in losses],
    }


def _planned_steps(training: Training) -> tuple[int, int]:
    """The steps that the amount of data calls for, and the fewest that stopping early may leave."""
    n_examples = sum(map(len, training.original.parts("train", "in")))
    # A penalty must have the time to act.
    starts = [v for k, v in training.hparams.items() if k.endswith("penalty_anneal_iters")]
    least = max([MIN_STEPS, *(2 * int(start) for start in starts)])
    sized = max(least, USUAL_STEPS, round(STEPS_PER_ROOT * math.sqrt(n_examples)))
    return min(training.n_steps, sized), least


def _with_validation(training: Training) -> Domains:
    """The data with some training domains for validation, unless it has its own or too few."""
    data = training.original
    train = np.random.default_rng(training.experiment.trial_seed).permutation(data.indices("train"))
    # Others' methods may compare domains, and so need two.
    fewest = 1 if isinstance(training.method, Method) or training.entry.name == BASELINE else 2
    if "val" in data.roles or len(train) <= fewest:
        return data
    held = train[: max(1, len(train) // HELD_OUT_OF)]
    return replace(data, roles=["val" if i in held else role for i, role in enumerate(data.roles)])


def _run(
    job: Training, data: Domains, looks: list[int], size: int, between: Callable[[], None]
) -> tuple[torch.nn.Module, np.ndarray, np.ndarray]:
    """The trained algorithm, its held-out outputs [looks, examples, n], and their targets."""
    splits = data.validation()
    splits = splits[:: math.ceil(len(splits) / MAX_DOMAINS)]
    # Each domain has the same say, and enough examples for a context.
    splits = [split.sample(max(MAX_EXAMPLES // len(splits), 2 * size)) for split in splits]
    outputs = []
    with preserve_state(), notices.held():
        seed_everything(job.seed)
        setup = Setup(Watched(job.hparams), data, job.seed)
        pilot = Training(job.experiment, job.device, Group(alone=True), setup=setup)
        pilot.stop_after(looks[-1])
        evaluator = Evaluator(pilot.method, job.experiment.trial_seed, pilot.loader)
        with pilot.running():
            for step in range(looks[-1]):
                pilot.step(step)
                between()
                if step + 1 in looks:
                    with pilot.autocast():
                        scores = evaluator.score_all(splits, [size], keep_logits=True)
                    outputs.append(np.concatenate([s.logits for s in scores], 1))
    targets = np.concatenate([split.labels for split in splits])
    learnable = np.isin(targets, data.targets("train")) | (data.task.name == "regression")
    return pilot.algorithm, np.concatenate(outputs)[:, learnable], targets[learnable]


@torch.no_grad()
def _copy_weights(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """Buffers hold statistics of the job's own data. A layer may have a row for each domain."""
    learnt = dict(source.named_parameters())
    for name, weight in target.named_parameters():
        if name in learnt and learnt[name].shape == weight.shape:
            weight.copy_(learnt[name])


@torch.no_grad()
def divide_outputs(training: Training, temperature: float) -> bool:
    """Folds it into the last layer, so that every way to predict has it. False if none will do."""
    model, split = WithoutContext(training.method), training.data.parts("train", "in")[0]
    x = split.env.load(split.indices[:8]).to(training.device)

    def probe() -> tuple[torch.nn.Module, torch.Tensor]:
        with evaluating(model), preserve_state(model), training.method.guarded() as undo:
            head, _, outputs = linear_head("", model, x)
            undo()
        return head, outputs

    try:
        head, before = probe()
    except UserError:
        return False
    weights = [(weight, weight.clone()) for weight in head.parameters(recurse=False)]
    for weight, _ in weights:
        weight.div_(temperature)
    fits = (probe()[1] * temperature).allclose(before, 1e-3, 1e-3)
    if not fits:
        for weight, saved in weights:
            weight.copy_(saved)
    return fits
