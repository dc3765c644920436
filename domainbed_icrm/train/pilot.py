"""Early stopping and calibration, from a pilot run that holds out whole domains.

A model is always surer of its own domains than it should be of a new one. The pilot trains in
rounds until a new domain is served worse, and finds the temperature that suits one.
The job then goes on from its best weights, on all the domains.
"""

import math
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import replace
from itertools import pairwise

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

#: With n training examples, a pilot takes up to this many steps times the root of n.
STEPS_PER_ROOT = 8
#: Its first round passes so often over the examples, since a rise before that would be noise.
#: It is never shorter than a cycle of the rate needs.
FIRST_EPOCHS, SHORTEST_ROUND = 4, 150
#: The held-out loss must rise by this factor to end it. A hard problem begins with a plateau.
RISE = 1.01
#: The job takes at least this many after its pilot, to learn the domains that were held out.
MIN_STEPS = 200
#: The pilot holds out one domain in so many.
HELD_OUT_OF = 4
#: It is scored on so many examples of so many domains at most.
MAX_EXAMPLES, MAX_DOMAINS = 1000, 20


def run_pilot(training: Training, heartbeat: Callable[[], object], progress: bool | None) -> Pilot:
    """Leaves the best round's weights in `training`, which is to take as many steps again."""
    # A penalty must have the time to act.
    starts = [v for k, v in training.hparams.items() if k.endswith("penalty_anneal_iters")]
    least = min(training.n_steps, max([MIN_STEPS, *(2 * int(start) for start in starts)]))
    ends = _ends_of_rounds(training, least)
    planned = min(training.n_steps, 2 * ends[-1])
    found: Pilot = {"planned": planned, "steps": planned, "temperature": 1.0, "losses": []}
    best_loss = math.inf

    def between() -> None:
        heartbeat()
        bar.update()

    with (
        notices.progress_bar("Pilot", ends[-1], show=progress) as bar,
        preserve_state(),
        notices.held(),
        suppress(DivergedError),  # The job itself then says at which step.
        closing(_rounds(training, ends, between)) as rounds,
    ):
        for end, algorithm, loss, temperature in rounds:
            found["losses"].append(round(loss, 4))
            found["temperature"] = temperature  # The last round is the nearest to the job's length.
            if loss < best_loss:
                best_loss, found["steps"] = loss, min(planned, max(least, end))
                _copy_weights(algorithm, training.algorithm)
            elif loss > RISE * best_loss:
                break
    return found


def _ends_of_rounds(training: Training, least: int) -> list[int]:
    """There are at least two, and each doubles the steps so far."""
    n_examples = sum(map(len, training.original.parts("train", "in")))
    most = min(training.n_steps // 2, round(STEPS_PER_ROOT * math.sqrt(n_examples)))
    for_epochs = round(FIRST_EPOCHS * n_examples / training.examples_per_step)
    first = max(SHORTEST_ROUND, math.ceil(least / 2), min(for_epochs, most // 2))
    first = min(first, math.ceil(training.n_steps / 2))
    ends = [first, 2 * first]
    while 2 * ends[-1] <= most:
        ends.append(2 * ends[-1])
    return ends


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


def _rounds(
    job: Training, ends: list[int], between: Callable[[], None]
) -> Generator[tuple[int, torch.nn.Module, float, float], None, None]:
    """After each: its end, the algorithm, and its held-out loss at its best temperature."""
    # A test-time method trains exactly as its base does.
    size = 0 if job.method.adapter_class else max(job.settings.context_sizes)
    data = _with_validation(job)
    if not (splits := data.validation()):
        return
    splits = splits[:: math.ceil(len(splits) / MAX_DOMAINS)]
    # Each domain has the same say, and enough examples for a context.
    splits = [split.sample(max(MAX_EXAMPLES // len(splits), 2 * size)) for split in splits]
    targets = np.concatenate([split.labels for split in splits])
    learnable = np.isin(targets, data.targets("train")) | (data.task.name == "regression")
    if not learnable.any():
        return
    seed_everything(job.seed)
    setup = Setup(Watched(job.hparams), data, job.seed)
    pilot = Training(job.experiment, job.device, Group(alone=True), setup=setup)
    evaluator = Evaluator(pilot.method, job.experiment.trial_seed, pilot.loader)
    with pilot.running():
        for start, end in pairwise([0, *ends]):
            # The rate falls to 0 in each round, so that the weights have settled when it is scored.
            pilot.stop_after(end)
            for step in range(start, end):
                pilot.step(step)
                between()
            with pilot.autocast():
                scores = evaluator.score_all(splits, [size], keep_logits=True)
            [outputs] = np.concatenate([score.logits for score in scores], 1)
            judged = job.method.task.calibrated(outputs[learnable], targets[learnable])
            yield end, pilot.algorithm, *judged


@torch.no_grad()
def _copy_weights(source: torch.nn.Module, target: torch.nn.Module) -> None:
    """The job keeps its statistics, and frozen weights, whose features it may have cached.

    A layer may have a row for each domain, and so another shape.
    """
    learnt = dict(source.named_parameters())
    for name, weight in target.named_parameters():
        if weight.requires_grad and name in learnt and learnt[name].shape == weight.shape:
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
