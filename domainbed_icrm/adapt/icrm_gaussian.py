"""ICRM_Gaussian: any trained model, with Gaussians in its features that follow the context."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_icrm import notices
from domainbed_icrm.adapt.base import Adapter, AdapterSettings, Labelled, Learnt
from domainbed_icrm.adapt.gaussians import Gaussians
from domainbed_icrm.core.predictor import Blockwise, Shape, Traceable, features_and_outputs
from domainbed_icrm.core.records import Search
from domainbed_icrm.errors import UserError
from domainbed_icrm.runtime.devices import without_autocast
from domainbed_icrm.settings import SHARE, Hparams, Setting, integer, optional

MAX_DIMS = 96
#: The chance that the base is right instead. Gaussians alone are far too sure of an outlier.
DOUBT = 0.3
SHARPNESSES = (1.0, 1.5, 2.0, 3.0)
#: The usual trust comes first. At 0 the context counts for nothing, and the model is its base.
TRUSTS = (0.6, 0.0, 0.2, 1.0)
#: The search holds out so many groups of domains, and draws so many contexts of each kind in all.
MAX_FOLDS, TRIALS, TRIAL_CONTEXT, TRIAL_QUERIES = 4, 32, 100, 64
#: Another trust must gain this much accuracy, and this many standard errors of that gain.
MIN_GAIN, MIN_ERRORS = 0.005, 2


class GaussianSettings(AdapterSettings):
    #: How many labelled examples an unlabeled one is worth. None leaves it to the search.
    gaussian_trust = Setting[float | None](None, optional(SHARE))
    gaussian_window = Setting(1000, integer(1))


class Rows(NamedTuple):
    features: Tensor
    logits: Tensor
    labels: Tensor
    domains: Tensor

    def where(self, mask: Tensor) -> "Rows":
        return Rows(*(values[mask] for values in self))


class ICRM_Gaussian(Adapter, isolates=True):
    settings = GaussianSettings()
    learns = True
    changes_network = False
    saved = ("observed",)

    @classmethod
    def check_source(cls, n_domains: int) -> None:
        if n_domains < 2:
            raise UserError(
                f"{cls.__name__} learns how classes move from one domain to another, so it needs "
                f"at least 2 training domains, and there is {n_domains or 'none'}."
            )

    @classmethod
    def learn(
        cls, model: nn.Module, hparams: Hparams, train: Iterable[Labelled], val: Iterable[Labelled]
    ) -> tuple[Learnt, Search | None]:
        settings = GaussianSettings(hparams)
        rows = _read(model, train)
        assert rows
        centre, axes = _principal_axes(rows.features)
        rows = rows._replace(features=(rows.features - centre) @ axes)
        fitted = Gaussians.fit(rows.features, rows.labels, rows.domains)
        # The Gaussians are as sure as the training rows allow, and would drown a calibrated base.
        losses = [F.cross_entropy(factor * rows.logits, rows.labels) for factor in SHARPNESSES]
        fitted = fitted._replace(sharpness=torch.tensor(SHARPNESSES)[torch.stack(losses).argmin()])
        search = None
        if settings.gaussian_trust is None and settings.adapter_search is not False:
            if held := _read(model, val):
                folds = [(fitted, held._replace(features=(held.features - centre) @ axes))]
            else:
                folds = list(_cross_validation_folds(rows))
            search = _search(folds)
        trust = torch.tensor(search["chosen"]["gaussian_trust"] if search else TRUSTS[0])
        learnt = fitted._replace(basis=axes @ fitted.basis)._asdict()
        return learnt | {"centre": centre, "trust": trust}, search

    def reset(self) -> None:
        self.observed = torch.empty(0)

    def observe(self, x: Tensor) -> None:
        rows = self._encode(x)
        window = max(len(x), self.settings.gaussian_window)
        self.observed = torch.cat([self.observed.to(rows), rows])[-window:]

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        if not len(self.observed):
            return self.network(x)
        queries = self._encode(x)
        return self._logits(queries[None], self.observed.to(queries)[None])[0]

    def blockwise(self, shape: Shape) -> Blockwise | None:
        def answer(queries: Tensor, context: Tensor, sizes: Sequence[int], _: object) -> Tensor:
            return torch.stack([self._logits(queries, context[:, :size]) for size in sizes])

        if type(self) is not ICRM_Gaussian:  # A subclass may do more.
            return None
        n_classes, dims = self._gaussians.means.shape
        return Blockwise(self._encode, answer, dims + n_classes + 1, 1 / 64, n_classes / 640)

    def traceable(self) -> Traceable | None:
        def answer(x: Tensor, context: Tensor, count: Tensor) -> Tensor:
            queries, rows = self._encode(x)[None, :, 1:], self._encode(context)[None]
            keys, places = rows[..., :1], torch.arange(rows.shape[1])
            repeats = ((keys == keys.mT) & (places < places[:, None])).any(-1)
            found = _adapted(gaussians, queries, rows[..., 1:], ~repeats & (places < count), trust)
            return found.where(count > 0, queries[..., -found.shape[-1] :])[0]

        gaussians, trust = self._gaussians, self._trust
        return answer

    @cached_property
    def _gaussians(self) -> Gaussians:
        if not self.learnt:
            raise UserError(
                f"{type(self).__name__} must first learn from labelled training domains: use "
                "`fit`, or `adapt` with source=data."
            )
        return Gaussians(*(self.learnt[name] for name in Gaussians._fields))

    @cached_property
    def _trust(self) -> float:
        chosen = self.settings.gaussian_trust
        return float(self.learnt["trust"]) if chosen is None else chosen

    @torch.no_grad()
    def _encode(self, x: Tensor) -> Tensor:
        """A number that tells the input from others, its coordinates, and the base's logits."""
        features, logits = features_and_outputs(self.network, x)
        with without_autocast(x):
            z = (features.float() - self.learnt["centre"]) @ self._gaussians.basis
            flat = x.flatten(1).float().nan_to_num()
            key = (flat * torch.arange(1, flat.shape[1] + 1, device=x.device).sin()).sum(1, True)
            return torch.cat([key, z, logits], 1)

    def _logits(self, queries: Tensor, context: Tensor) -> Tensor:
        trust, counted = self._trust if context.shape[1] else 0, _is_new(context[..., 0])
        with without_autocast(queries):
            return _adapted(self._gaussians, queries[..., 1:], context[..., 1:], counted, trust)


def _is_new(keys: Tensor) -> Tensor:
    """A repeat in a context says nothing new."""
    keys, order = keys.sort(stable=True)
    is_new = keys.diff(prepend=keys[:, :1] - math.inf) > 0
    return is_new.scatter(1, order, is_new)


def _adapted(
    gaussians: Gaussians, queries: Tensor, context: Tensor, counted: Tensor, trust: float
) -> Tensor:
    """Each row has its coordinates, and then the base's logits, which a trust of 0 leaves alone.

    A class that the training domains lack keeps the probability that the base gives it.
    """
    dims, known = gaussians.means.shape[1], gaussians.classes
    if not trust:
        return queries[..., dims:]
    base = queries[..., dims:].log_softmax(-1)
    own, others = (
        (x[..., :dims].float(), x[..., dims + known].float()) for x in (queries, context)
    )
    found = gaussians.adapted(*own, *others, counted, trust)
    found = base.index_copy(-1, known, found + base[..., known].logsumexp(-1, keepdim=True))
    return torch.logaddexp(found + math.log(1 - DOUBT), base + math.log(DOUBT))


def _read(model: nn.Module, batches: Iterable[Labelled]) -> Rows | None:
    parts = [
        (*(values.float().cpu() for values in features_and_outputs(model, x)), y, domains)
        for x, y, domains in batches
    ]
    return Rows(*map(torch.cat, zip(*parts, strict=True))) if parts else None


def _principal_axes(features: Tensor) -> tuple[Tensor, Tensor]:
    """The centre, and the leading axes of the standardised features."""
    std, centre = torch.std_mean(features, 0, correction=0)
    # A unit that hardly ever fires is not blown up.
    scale = (std + 0.1 * std.median()).where(std > 1e-6 * centre.abs(), math.inf)
    if len(std) <= MAX_DIMS:
        return centre, torch.diag(1 / scale)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        axes = torch.svd_lowrank((features - centre) / scale, min(MAX_DIMS, len(features)), 4)[2]
    return centre, axes / scale[:, None]


def _cross_validation_folds(rows: Rows) -> Iterator[tuple[Gaussians, Rows]]:
    """Each group of training domains, with the Gaussians of the others.

    The model has been trained on all of them, and would seem to need no help. So those Gaussians,
    unadapted, stand in for it.
    """
    domains = rows.domains.unique()
    if len(domains) < 3:
        notices.caveat(
            "With 2 training domains and none for validation, ICRM_Gaussian can learn little of "
            "how domains differ, and cannot check its settings."
        )
        return
    for fold in range(min(MAX_FOLDS, len(domains))):
        is_held = torch.isin(rows.domains, domains[fold::MAX_FOLDS])
        rest, held = rows.where(~is_held), rows.where(is_held)
        fitted = Gaussians.fit(rest.features, rest.labels, rest.domains)
        logits = fitted.unadapted(held.features @ fitted.basis).log_softmax(-1)
        everywhere = torch.full_like(held.logits, -100).index_copy(1, fitted.classes, logits)
        yield fitted, held._replace(logits=everywhere)


def _search(folds: Sequence[tuple[Gaussians, Rows]]) -> Search | None:
    """The usual trust stays unless another is clearly more accurate."""
    rng, by_fold = np.random.default_rng(0), []
    for gaussians, rows in folds:
        trials = list(_trials(rows.labels.numpy(), rows.domains.numpy(), TRIALS // len(folds), rng))
        if not trials:
            continue
        queries, context = (torch.from_numpy(np.stack(part)) for part in zip(*trials, strict=True))
        encoded = torch.cat([rows.features @ gaussians.basis, rows.logits], 1)
        given = (encoded[queries], encoded[context], _is_new(context.float()))
        answers = [_adapted(gaussians, *given, trust) for trust in TRUSTS]
        by_fold.append((torch.stack(answers).argmax(-1) == rows.labels[queries]).float().mean(-1))
    if not by_fold:
        return None
    accuracy = torch.cat(by_fold, 1)
    gains = accuracy - accuracy[0]
    least = (MIN_ERRORS * gains.std(1) / math.sqrt(gains.shape[1])).clamp_min(MIN_GAIN)
    clear_gains = gains.mean(1).where(gains.mean(1) > least, 0)
    chosen = TRUSTS[int(clear_gains.argmax())]
    return {
        "grid": {"gaussian_trust": list(TRUSTS)},
        "chosen": {"gaussian_trust": chosen},
        "scores": accuracy.mean(1).tolist(),
        "by_default": True,
    }


def _trials(
    labels: np.ndarray, domains: np.ndarray, count: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows of queries and of a context. Each set of queries has a plain and a skewed one."""
    names, sizes = np.unique(domains, return_counts=True)
    for name in islice(cycle(rng.permutation(names[sizes > 1])), count):
        own = rng.permutation(np.flatnonzero(domains == name))
        queries, rest = np.split(own, [min(TRIAL_QUERIES, math.ceil(len(own) / 3))])
        _, codes, counts = np.unique(labels[rest], return_inverse=True, return_counts=True)
        chances = (rng.dirichlet(np.full(len(counts), 0.1)) / counts)[codes]
        skewed = rng.choice(rest, TRIAL_CONTEXT, p=chances / chances.sum())
        for context in (np.resize(rest, TRIAL_CONTEXT), skewed):
            yield np.resize(queries, TRIAL_QUERIES), context
