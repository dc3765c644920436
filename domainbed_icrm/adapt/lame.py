"""LAME (Boudiaf et al. 2022)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from domainbed_icrm.adapt import layers
from domainbed_icrm.networks.layers import linear_head
from domainbed_icrm.runtime.devices import without_autocast
from domainbed_icrm.settings import JobSettings, Setting, integer, number, one_of

MAX_ROUNDS, TOLERANCE = 100, 1e-8
#: At most so many affinities are held at once.
MAX_ENTRIES = 2**22
#: Distances that differ by less differ by rounding.
TIE = 1e-5


class LAMESettings(JobSettings):
    lame_affinity = Setting("knn", one_of("knn", "rbf"))
    lame_neighbours = Setting(5, integer(1))
    lame_weight = Setting(1.0, number(0))


class LAME(layers.OnFeatures, isolates=True):
    """Pulls the predictions of rows with similar features together. No weight changes.

    A query is solved together with the batch that was observed last, and with no other query.
    """

    settings = LAMESettings()
    grid = (("lame_weight", (0.1, 0.3, 1.0)), ("lame_neighbours", (3, 5)))

    def reset(self) -> None:
        super().reset()
        self.context: tuple[Tensor, Tensor] | None = None

    def observe(self, x: Tensor) -> None:
        self.context = self._read(x)

    def step(self, x: Tensor) -> Tensor:
        self.context = features, unary = self._read(x)
        return self._solve(_distances(features, features)[None], unary[None])[0]

    def predict(self, x: Tensor) -> Tensor:
        if self.context is None:
            return super().predict(x)
        features, unary = self._read(x)
        known, known_unary = self.context
        among = F.pad(_distances(known, known), (0, 1, 0, 1))
        to_known = _distances(features, known)
        width = max(1, MAX_ENTRIES // among.numel())
        found = []
        for apart, own in zip(to_known.split(width), unary.split(width), strict=True):
            distances = among.repeat(len(own), 1, 1)
            distances[:, -1, :-1] = distances[:, :-1, -1] = apart
            everyone = torch.cat([known_unary.expand(len(own), -1, -1), own[:, None]], 1)
            found.append(self._solve(distances, everyone)[:, -1])
        return torch.cat(found)

    def _read(self, x: Tensor) -> tuple[Tensor, Tensor]:
        _, features, logits = linear_head(type(self).__name__, self.network, x)
        precise = torch.promote_types(logits.dtype, torch.float32)
        unary = (logits.to(precise).softmax(1) + 1e-10).log()
        return F.normalize(features.to(precise), dim=1), unary

    def _affinity(self, distances: Tensor) -> Tensor:
        count, n_rows = self.settings.lame_neighbours, distances.shape[1]
        if self.settings.lame_affinity == "rbf":
            # Its pull grows with the batch, until one class wins.
            nearest = distances.kthvalue(min(count, n_rows), 2).values
            sigma = nearest.mean(1).clamp_min(1e-12)[:, None, None]  # It is 0 for identical rows.
            return (-((distances / sigma) ** 2) / 2).exp()
        itself = torch.eye(n_rows, dtype=torch.bool, device=distances.device)
        others, count = distances.masked_fill(itself, torch.inf), min(count, n_rows - 1)
        beyond = others - others.kthvalue(max(1, count), 2, keepdim=True).values
        nearer, tied = (links.to(distances) for links in (beyond < -TIE, beyond.abs() <= TIE))
        # Rows at one distance share what is left, or their order would decide.
        left = (count - nearer.sum(2, keepdim=True)) / tied.sum(2, keepdim=True).clamp_min(1)
        links = nearer + left * tied
        return (links + links.mT) / 2

    def _solve(self, distances: Tensor, unary: Tensor) -> Tensor:
        """Log-probabilities [problems, rows, classes]. Each problem stops at its own round."""
        affinity = self.settings.lame_weight * self._affinity(distances)
        result, p = torch.empty_like(unary), unary.softmax(2)
        unsettled, energy = torch.arange(len(p), device=p.device), p.new_zeros(len(p))
        for done in range(MAX_ROUNDS):
            with without_autocast(p):
                exponent = torch.baddbmm(unary, affinity, p)
            totals = exponent.logsumexp(2, keepdim=True)
            result[unsettled] = log_p = exponent - totals
            # The energy, sum p (ln p - exponent), is minus the sum of the totals.
            before, energy, p = energy, totals.sum((1, 2)), log_p.exp()
            going = ((energy - before).abs() > TOLERANCE * before.abs()) | (done < 2)
            if not going.all():
                unsettled, unary, affinity, p, energy = (
                    t[going] for t in (unsettled, unary, affinity, p, energy)
                )
            if not len(unsettled):
                break
        return result


def _distances(first: Tensor, second: Tensor) -> Tensor:
    return torch.cdist(first, second, compute_mode="donot_use_mm_for_euclid_dist")
