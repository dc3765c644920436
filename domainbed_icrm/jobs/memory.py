"""Each planned job's memory, found by running it on shapes alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from domainbed_icrm import notices
from domainbed_icrm.core import registry
from domainbed_icrm.core.backbones import encoder_of, is_frozen_encoder
from domainbed_icrm.core.devices import META, PeakMemory
from domainbed_icrm.core.foreign import as_predictor, predict_of
from domainbed_icrm.core.predictor import Predictor, Shape, evaluating
from domainbed_icrm.core.state import leaving_no_trace
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.evaluation.passes import default_width
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.rescoring import reload_data
from domainbed_icrm.jobs.sweep import Job
from domainbed_icrm.settings import Hparams, JobSettings, ReaderSettings
from domainbed_icrm.train.budget import size_the_step
from domainbed_icrm.train.trainers import trainer_class

N_CLASSES = 10


@dataclass(frozen=True)
class Footprint:
    n_bytes: float
    #: False if the update needs real values, so that a plain pass stood in for it.
    whole: bool = True

    def __str__(self) -> str:
        size = max(0.1, self.n_bytes / 2**30)
        return f"{'about' if self.whole else 'at least'} {size:.{1 if size < 10 else 0}f} GB"


class _OnShapes(PeakMemory):
    """On torch's meta device no value can be read, so a method that reads one is given a 1."""

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else 1
        if func is torch.ops.aten._to_copy.default and kwargs.get("device", META) != META:
            args = [torch.ones(args[0].shape, dtype=args[0].dtype)] if args[0].is_meta else args
        return func(*args, **kwargs)


def footprint(entry: AlgorithmEntry, shape: Shape, n_train: int, hparams: Hparams) -> Footprint:
    """The peak memory of a training step and a pass of evaluation on a GPU, in fp32."""
    settings, kind = JobSettings(hparams), entry.load()
    n_minibatches = settings.n_minibatches(n_train)
    hparams = hparams | {"compile": False} | _without_download(shape, hparams)
    with leaving_no_trace(), notices.held(), _OnShapes() as memory:
        with META:
            algorithm = kind(shape, N_CLASSES, n_train, hparams).to(META)
        method, whole = as_predictor(algorithm, shape), False
        vars(method)["fused_adam"] = False
        x = _blank_inputs(method, n_minibatches, int(settings.batch_size))
        y = x.new_zeros(x.shape[:2], dtype=torch.int64)
        with suppress(RuntimeError, ValueError, TypeError, IndexError, AssertionError):
            algorithm.update(list(zip(x, y, strict=True)))
            whole = True
        if not whole:
            predict_of(algorithm)(x.flatten(0, 1)).sum().backward()
        # The optimizer makes its moments after the first step's peak, and keeps them.
        memory.peak += 2 * sum(p.nbytes for p in algorithm.parameters() if p.requires_grad)
        with suppress(RuntimeError, UserError), torch.no_grad(), evaluating(method):
            _evaluate(method, max(settings.context_sizes))
    return Footprint(memory.peak, whole)


def _evaluate(method: Predictor, size: int) -> None:
    x = _blank_inputs(method, default_width(method.input_shape, META))
    if not method.stateless:
        predict_of(getattr(method, "algorithm", method))(x)
        return
    labels = x.new_zeros(size, dtype=torch.int64)
    method.predict(x, x.new_zeros(size, *method.input_shape), labels)


def _blank_inputs(method: Predictor, *counts: int) -> Tensor:
    method.takes_integers = any(getattr(part, "takes_tokens", False) for part in method.modules())
    kind = torch.int64 if method.takes_integers else None
    return torch.zeros(*counts, *method.input_shape, dtype=kind, device=META)


def _without_download(shape: Shape, hparams: Hparams) -> Hparams:
    if JobSettings(hparams).backbone != "host":
        return {"weights": "none"}
    if shape[1:] != (224, 224):
        return {}
    alike = "resnet18" if hparams.get("resnet18") else "resnet50"
    return {
        "backbone": "vit_base_patch14_dinov2" if hparams.get("vit") else alike,
        "weights": "none",
    }


def memory_by_job(jobs: Sequence[Job]) -> list[Footprint | None]:
    """None where the input's shape is unknown, or the algorithm cannot be built without values."""
    alike = defaultdict(list)
    for number, job in enumerate(jobs):
        args = job.train_args
        alike[job.kind, len(args["test_envs"])].append(number)
    found: dict[int, Footprint] = {}
    for numbers in tqdm(alike.values(), "Estimating memory", delay=2, disable=None, leave=False):
        with suppress(Exception):  # A fault is for the job to report.
            found |= zip(numbers, _of_draws([jobs[n].args for n in numbers]), strict=True)
    return [found.get(number) for number in range(len(jobs))]


def _of_draws(jobs: Sequence[JobArgs]) -> list[Footprint]:
    """The smallest and the largest batch are run, and the others lie on the line between."""

    entry, draws = registry.algorithm(jobs[0].algorithm), {}
    shape, n_train = _outline(jobs[0], jobs[0].resolve_hparams())
    for args in jobs:
        if (seeds := (args.hparams_seed, args.trial_seed)) not in draws:
            draws[seeds] = args.resolve_hparams()
            size_the_step(args.experiment(), draws[seeds], n_train, trainer_class(entry).n_batches)

    def step_size(hparams: Hparams) -> int:
        settings = JobSettings(hparams)
        return settings.batch_size * settings.n_minibatches(n_train)

    by_size = {step_size(hparams): hparams for hparams in draws.values()}
    low, high = min(by_size), max(by_size)
    ends = {size: footprint(entry, shape, n_train, by_size[size]) for size in {low, high}}
    slope = (ends[high].n_bytes - ends[low].n_bytes) / max(1, high - low)
    sizes = [step_size(draws[args.hparams_seed, args.trial_seed]) for args in jobs]
    return [Footprint(ends[low].n_bytes + slope * (size - low), ends[high].whole) for size in sizes]


def _outline(args: JobArgs, hparams: Hparams) -> tuple[tuple[int, ...], int]:
    """The input's shape, and the number of training environments."""
    entry, n_tests = registry.dataset(args.dataset), len(args.test_envs or ())
    shape = entry.input_shape
    if shape is None and "image_size" in hparams:
        shape = (3, *[ReaderSettings(hparams).image_size] * 2)
    if encoder_of(hparams):  # It decides the inputs, and only its files know how.
        is_of_texts = "max_tokens" in hparams and not is_frozen_encoder(hparams)
        shape = (ReaderSettings(hparams).max_tokens,) if is_of_texts else None
    if shape and entry.n_train_envs:
        return shape, entry.n_train_envs
    if shape and n_tests and (names := getattr(entry.load(), "ENVIRONMENTS", None)):
        return shape, len(names) - n_tests
    if entry.needs_data_dir and entry.fixed_split is not None:  # Loading it might download it.
        raise LookupError(entry.name)

    data = reload_data(args.to_dict(), hparams)
    return tuple(data.dataset.input_shape), len(data.indices("train"))
