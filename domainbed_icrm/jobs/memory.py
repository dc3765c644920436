"""The memory of planned jobs, found by running one step on shapes alone."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from tqdm import tqdm

from domainbed_icrm import notices, registry
from domainbed_icrm.core.predictor import Shape
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.foreign.predictors import as_predictor, predict_of
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.cost import PeakMemory
from domainbed_icrm.jobs.rescoring import reload_data
from domainbed_icrm.jobs.sweep import Job
from domainbed_icrm.registry.backbones import encoder_of, is_frozen_encoder
from domainbed_icrm.runtime.state import preserve_state
from domainbed_icrm.settings import Hparams, JobSettings, ReaderSettings
from domainbed_icrm.train.experiment import step_size
from domainbed_icrm.train.trainers import trainer_class

N_CLASSES = 10
#: torch's device for tensors that have a shape and no values.
META = torch.device("meta")


@dataclass(frozen=True)
class Footprint:
    n_bytes: float
    #: False if the update needs real values, so that a plain pass stood in for it.
    whole: bool = True

    def __str__(self) -> str:
        size = max(0.1, self.n_bytes / 2**30)
        return f"{'about' if self.whole else 'at least'} {size:.{1 if size < 10 else 0}f} GB"


class _OnShapes(PeakMemory):
    """A method that reads a value is given a 1."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 1.0 if args[0].is_floating_point() else 1
        return super().__torch_dispatch__(func, types, args, kwargs)


def footprint(entry: AlgorithmEntry, shape: Shape, n_train: int, hparams: Hparams) -> Footprint:
    """The peak memory of a training step, in fp32."""
    settings, kind, whole = JobSettings(hparams), entry.load(), True
    sizes = (settings.n_minibatches(n_train), int(settings.batch_size))
    hparams = hparams | {"compile": False} | _without_download(shape, hparams)
    with preserve_state(), notices.held(), _OnShapes(META) as memory:
        with META:
            algorithm = kind(shape, N_CLASSES, n_train, hparams).to(META)
        method = as_predictor(algorithm, shape)
        vars(method)["fused_adam"] = False
        method.takes_integers = any(getattr(m, "takes_tokens", False) for m in method.modules())
        y = torch.zeros(sizes, dtype=torch.int64, device=META)
        x = y.new_zeros(*sizes, *shape, dtype=None if method.takes_integers else torch.float32)
        try:
            algorithm.update(list(zip(x, y, strict=True)))
        except (RuntimeError, ValueError, TypeError, IndexError, AssertionError):
            whole = False
            predict_of(algorithm)(x.flatten(0, 1)).sum().backward()
    # The optimizer makes its moments after the first step's peak, and keeps them.
    moments = 2 * sum(p.nbytes for p in algorithm.parameters() if p.requires_grad)
    return Footprint(memory.peak + moments, whole)


def _without_download(shape: Shape, hparams: Hparams) -> Hparams:
    if JobSettings(hparams).backbone != "host":
        return {"weights": "none"}
    if shape[1:] != (224, 224):
        return {}
    resnet = "resnet18" if hparams.get("resnet18") else "resnet50"
    alike = "vit_base_patch14_dinov2" if hparams.get("vit") else resnet
    return {"backbone": alike, "weights": "none"}


def memory_by_job(jobs: Sequence[Job]) -> list[Footprint | None]:
    """Jobs that differ only in their draw all get the figure of the one with the largest step.

    None where the input's shape is unknown, or the algorithm cannot be built without values.
    """
    alike = defaultdict(list)
    for job in jobs:
        alike[job.kind, len(job.args.test_envs or ())].append(job.args)
    found = {}
    for key in tqdm(alike, "Estimating memory", delay=2, disable=None, leave=False):
        with suppress(Exception):  # A fault is for the job to report.
            found[key] = _of_largest(alike[key])
    return [found.get((job.kind, len(job.args.test_envs or ()))) for job in jobs]


def _of_largest(jobs: Sequence[JobArgs]) -> Footprint:
    entry, draws = registry.algorithm(jobs[0].algorithm), []
    shape, n_train = _outline(jobs[0], jobs[0].resolve_hparams())
    for args in {(args.hparams_seed, args.trial_seed): args for args in jobs}.values():
        hparams = args.resolve_hparams()
        hparams |= step_size(args.experiment(), hparams, n_train, trainer_class(entry).n_batches)
        draws.append(JobSettings(hparams))
    largest = max(draws, key=lambda draw: draw.batch_size * draw.n_minibatches(n_train))
    return footprint(entry, shape, n_train, largest.hparams)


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
