"""ICRM_Gaussian: any trained model, with Gaussians that follow the context and its labels."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_icrm import notices
from domainbed_icrm.adapt.base import Learnt
from domainbed_icrm.adapt.fine_tune import fine_tuned
from domainbed_icrm.adapt.from_rows import Examples, FromRows, LabelSettings, Rows, is_new, one_hot
from domainbed_icrm.adapt.gaussians import Gaussians
from domainbed_icrm.adapt.random_effects import RandomEffects, held_out_predictions
from domainbed_icrm.core.predictor import Labelled, Precomputed, Traceable, features_and_outputs
from domainbed_icrm.core.records import Search
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import SHARE, Hparams, Setting, integer, optional

MAX_DIMS, MAX_SLOPES = 96, 32
#: The chance that the base is right instead. Gaussians alone are far too sure of an outlier.
DOUBT = 0.3
#: It grows by this where labels are skewed, since EM then hands rows to classes that are absent.
DOUBT_IF_SKEWED = 0.33
#: Of the last layer that labels fine-tune, before the Gaussians are put on it.
FREEDOM = 10.0
SHARPNESSES = (1.0, 1.5, 2.0, 3.0)
#: The usual trust comes first. At 0 the context counts for nothing, and the model is its base.
TRUSTS = (0.6, 0.0, 0.2, 1.0)
#: The search holds out so many groups of domains, and draws so many contexts of each kind in all.
MAX_FOLDS, TRIALS, TRIAL_CONTEXT, TRIAL_QUERIES = 4, 32, 100, 64
#: Another trust must gain this much accuracy, and this many standard errors of that gain.
MIN_GAIN, MIN_ERRORS = 0.005, 2
#: The mean gain must make up for this much of the loss in that share of the worst domains.
WORST_WEIGHT, WORST_SHARE = 0.25, 0.2


class GaussianSettings(LabelSettings):
    #: How many labelled examples an unlabeled one is worth. None leaves it to the search.
    gaussian_trust = Setting[float | None](None, optional(SHARE))
    gaussian_window = Setting(1000, integer(1))


class ICRM_Gaussian(FromRows, isolates=True):
    """Classes are Gaussians that move with the domain. A regression gets random effects."""

    settings = GaussianSettings()

    @classmethod
    def check_source(cls, n_domains: int) -> None:
        if n_domains < 2:
            raise UserError(
                f"{cls.__name__} learns how one domain differs from another, so it needs "
                f"at least 2 training domains, and there is {n_domains or 'none'}."
            )

    @staticmethod
    def read(model: nn.Module, x: Tensor, regresses: bool) -> tuple[Tensor, Tensor]:
        if regresses and x.ndim == 2 and x.is_floating_point():
            # A model's own features have been fitted to the training domains' offsets.
            return features_and_outputs(model, x, Precomputed)
        return features_and_outputs(model, x)

    @classmethod
    def learn(
        cls, model: nn.Module, hparams: Hparams, train: Iterable[Labelled], val: Iterable[Labelled]
    ) -> tuple[Learnt, Search | None]:
        settings = GaussianSettings(hparams)
        rows = cls.examples(model, train)
        assert rows
        if rows.labels.is_floating_point():
            return _random_effects(rows, hparams["ordered"]), None
        centre, axes = _principal_axes(rows.features, MAX_DIMS)
        rows = rows._replace(features=(rows.features - centre) @ axes)
        fitted = Gaussians.fit(rows.features, rows.labels, rows.domains)
        # The Gaussians are as sure as the training rows allow, and would drown a calibrated base.
        losses = [F.cross_entropy(factor * rows.outputs, rows.labels) for factor in SHARPNESSES]
        fitted = fitted._replace(sharpness=torch.tensor(SHARPNESSES)[torch.stack(losses).argmin()])
        search = None
        if settings.gaussian_trust is None and settings.adapter_search is not False:
            if held := cls.examples(model, val):
                held = held._replace(features=(held.features - centre) @ axes)
                search = _search([(fitted, held)], weighs_risk=True)
            else:  # A stand-in cannot show that the base is better than the Gaussians.
                search = _search(list(_cross_validation_folds(rows)), weighs_risk=False)
        trust = torch.tensor(search["chosen"]["gaussian_trust"] if search else TRUSTS[0])
        learnt = fitted._replace(basis=axes @ fitted.basis)._asdict()
        return learnt | {"centre": centre, "trust": trust}, search

    @property
    def window(self) -> int:  # type: ignore[override]
        return self.settings.gaussian_window

    def answer(
        self, queries: Rows, context: Rows, counted: Tensor, labels: Tensor | None
    ) -> Tensor:
        if not self.regresses:
            gaussians = Gaussians(*(self.learnt[name] for name in Gaussians._fields))
            return _adapted(gaussians, queries, context, counted, self._trust, labels)
        if labels is None:
            return queries.outputs
        effects = RandomEffects(*(self.learnt[name] for name in RandomEffects._fields))
        return effects.adapted(queries, context, labels)

    def traceable(self) -> Traceable | None:
        _ = self._trust  # A graph cannot branch on a tensor, so it is read before the trace.
        return super().traceable()

    @cached_property
    def _trust(self) -> float:
        chosen = self.settings.gaussian_trust
        return float(self.learnt.get("trust", 0)) if chosen is None else chosen


def _adapted(
    gaussians: Gaussians,
    queries: Rows,
    context: Rows,
    counted: Tensor,
    trust: float,
    labels: Tensor | None = None,
) -> Tensor:
    """At a trust of 0 it is the base, as any labels have fine-tuned it.

    A class that the training domains lack keeps the probability that the base gives it.
    """
    known, doubt, classes = gaussians.classes, queries.outputs.new_full((), DOUBT), None
    logits, context_logits = queries.outputs, context.outputs
    if labels is not None:
        logits, context_logits = fine_tuned(queries, context, labels, FREEDOM)
        classes = one_hot(labels, logits.shape[-1])[..., known]
        count = classes.sum((1, 2), keepdim=True)
        doubt = doubt + DOUBT_IF_SKEWED * gaussians.class_shares(classes)[1] * count / (count + 1)
        counted = counted & (labels.isnan() | classes.any(-1))
    if not trust:
        return logits
    base = logits.log_softmax(-1)
    own = queries.features, logits[..., known].float()
    others = context.features, context_logits[..., known].float()
    found = gaussians.adapted(*own, *others, counted, trust, classes)
    found = base.index_copy(-1, known, found + base[..., known].logsumexp(-1, keepdim=True))
    return torch.logaddexp(found + (1 - doubt).log(), base + doubt.log())


def _random_effects(rows: Examples, ordered: bool) -> Learnt:
    centre, axes = _principal_axes(rows.features, MAX_DIMS)
    outputs = held_out_predictions(rows._replace(features=(rows.features - centre) @ axes))
    centre, axes = _principal_axes(rows.features, MAX_SLOPES)
    held_out = rows._replace(features=(rows.features - centre) @ axes, outputs=outputs)
    effects = RandomEffects.fit(held_out, ordered)
    return effects._asdict() | {"centre": centre, "basis": axes, "regresses": torch.tensor(True)}


def _principal_axes(features: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The centre, and the leading axes of the standardised features."""
    std, centre = torch.std_mean(features, 0, correction=0)
    # A unit that hardly ever fires is not blown up.
    scale = (std + 0.1 * std.median()).where(std > 1e-6 * centre.abs(), math.inf)
    if len(std) <= most:
        return centre, torch.diag(1 / scale)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        axes = torch.svd_lowrank((features - centre) / scale, min(most, len(features)), 4)[2]
    return centre, axes / scale[:, None]


def _cross_validation_folds(rows: Examples) -> Iterator[tuple[Gaussians, Examples]]:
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
        everywhere = torch.full_like(held.outputs, -100).index_copy(1, fitted.classes, logits)
        yield fitted, held._replace(outputs=everywhere)


def _search(folds: Sequence[tuple[Gaussians, Examples]], weighs_risk: bool) -> Search | None:
    """The usual trust stays unless another is clearly more accurate, or none is worth the risk."""
    rng, by_fold, domains = np.random.default_rng(0), [], []
    for gaussians, rows in folds:
        trials = list(_trials(rows.labels.numpy(), rows.domains.numpy(), TRIALS // len(folds), rng))
        if not trials:
            continue
        queries, context = (torch.from_numpy(np.stack(part)) for part in zip(*trials, strict=True))
        z, counted = rows.features @ gaussians.basis, is_new(context.float())
        asked, given = (Rows(z[places], rows.outputs[places]) for places in (queries, context))
        answers = [_adapted(gaussians, asked, given, counted, trust) for trust in TRUSTS]
        by_fold.append((torch.stack(answers).argmax(-1) == rows.labels[queries]).float().mean(-1))
        domains.append(rows.domains[queries[:, 0]])
    if not by_fold:
        return None
    accuracy = torch.cat(by_fold, 1)
    gains = accuracy - accuracy[0]
    least = (MIN_ERRORS * gains.std(1) / math.sqrt(gains.shape[1])).clamp_min(MIN_GAIN)
    best = int(gains.mean(1).where(gains.mean(1) > least, 0).argmax())
    plain = (accuracy[best] - accuracy[TRUSTS.index(0)])[::2], torch.cat(domains)[::2]
    is_worth_it = not weighs_risk or outweighs_its_risk(*plain)
    return {
        "grid": {"gaussian_trust": list(TRUSTS)},
        "chosen": {"gaussian_trust": TRUSTS[best] if is_worth_it else 0.0},
        "scores": accuracy.mean(1).tolist(),
        "by_default": True,
    }


def outweighs_its_risk(gains: Tensor, domains: Tensor) -> bool:
    """Beside a better base, the Gaussians mend as many answers as they spoil: some domains lose."""
    by_domain = torch.stack([gains[domains == own].mean() for own in domains.unique()])
    worst = by_domain.sort().values[: math.ceil(WORST_SHARE * len(by_domain))]
    return bool(by_domain.mean() + WORST_WEIGHT * worst.mean() > -MIN_GAIN)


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
