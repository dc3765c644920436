"""Classes as Gaussians whose means move with the domain: the ICRM paper's Theorem 3 (A.4, A.5).

In a domain, class k has the features N(mean_k + s + t_k, I). The move s ~ N(0, shared) is common to
all classes, and t_k ~ N(0, own) is that class's alone. That prior, which the training domains give,
replaces the paper's match to the nearest one. EM on a context finds the moves.
"""

from typing import NamedTuple

import torch
from torch import Tensor

#: The share of a move's variance that is spread evenly, since few domains show few directions.
ISOTROPY = 0.3
#: A network's features are not independent, so a Gaussian's log-density counts for this much less.
TEMPERATURE = 4.0
#: The Gaussians' weight beside the base model, and the size of context that gives them half of it.
MAX_WEIGHT, HALF_WEIGHT_AT = 0.6, 20
#: Rounds of EM: on the class shares alone, then in all, of which the first move all classes alike.
SHARE_ROUNDS, ROUNDS, SHARED_ROUNDS = 10, 8, 2
#: For each class, the concentrations of the Dirichlets that a context's class shares may come from.
CONCENTRATIONS = (0.1, 1.0, 30.0)


class Gaussians(NamedTuple):
    """In the coordinates that `basis` gives, where all covariances are diagonal."""

    #: [features, dims]
    basis: Tensor
    #: [classes, dims]
    means: Tensor
    #: [dims] each
    shared: Tensor
    own: Tensor
    #: [classes]: their shares, and their places among the base model's outputs.
    prior: Tensor
    classes: Tensor
    #: What the base model's logits are multiplied by, where they meet the Gaussians.
    sharpness: Tensor = torch.ones(())

    @staticmethod
    def fit(z: Tensor, labels: Tensor, domains: Tensor) -> "Gaussians":
        """From features [examples, dims] of at least two domains."""
        z = z.double()
        classes, labels = labels.unique(return_inverse=True)
        # A cell is one class in one domain.
        cells, cell_of, sizes = (domains * len(classes) + labels).unique(True, True, True)
        label, n = cells % len(classes), sizes.double()[:, None]
        domain = (cells // len(classes)).unique(return_inverse=True)[1]
        cell_means, weight = _sums(z, cell_of) / n, n / (n + 2)
        means = _sums(weight * cell_means, label) / _sums(weight, label)

        unbiased = (n / (n - 1).clamp_min(1)).sqrt()[cell_of]
        whiten = _whitening(((z - cell_means[cell_of]) * unbiased)[sizes[cell_of] > 1])
        moves = (cell_means - means[label]) @ whiten
        turn = torch.linalg.eigh((weight * moves).T @ moves).eigenvectors
        basis, moves, n_domains = whiten @ turn, moves @ turn, int(domain.max()) + 1

        def over_pairs(values: Tensor) -> Tensor:
            """The sum of the products of two cells of one domain."""
            return _sums(values, domain).square().sum(0) - values.square().sum(0)

        # All of a move's variance, less the noise of sampling; then what two classes share of it.
        total = ((weight * (moves**2 - 1 / n)).sum(0) / weight.sum()).clamp_min(0)
        total *= n_domains / (n_domains - 1)
        shared = over_pairs(weight * moves) / over_pairs(weight).clamp_min(1e-9)
        shared = shared.clamp_min(0).minimum(total)
        shared, own = (v.lerp(v.mean(), ISOTROPY) + 1e-3 for v in (shared, total - shared))
        prior = (labels.bincount() + 1) / (len(labels) + len(classes))
        means = means @ basis
        return Gaussians(
            basis.float(), means.float(), shared.float(), own.float(), prior.float(), classes
        )

    def unadapted(self, z: Tensor) -> Tensor:
        """Logits [..., classes] in a domain of which nothing is known."""
        variance = (1 + self.shared + self.own).expand_as(self.means)
        return 2 * _log_density(z, self.means, variance) + self.prior.log()

    def adapted(
        self,
        queries: Tensor,
        query_logits: Tensor,
        context: Tensor,
        context_logits: Tensor,
        counted: Tensor,
        trust: float,
        labels: Tensor | None = None,
    ) -> Tensor:
        """Log-probabilities [contexts, queries, classes].

        Features are [contexts, rows, dims], with the base model's logits for the same rows. Each
        context row that is `counted` [contexts, rows] is worth `trust` labelled ones, unless it has
        its class in `labels`, which are one-hot. Only those tell the queries' class shares.

        A skewed context looks like a move. So EM runs twice, on a leading axis: with the training
        class shares, and with free ones. Their evidence then weighs the two answers.
        """
        log_prior, counted = self.prior.log(), counted[..., None].float()
        size = counted.sum(1, keepdim=True)
        weight = MAX_WEIGHT * size / (size + HALF_WEIGHT_AT)
        worth: Tensor = trust * counted
        query_prior = log_prior
        if labels is not None:
            known = labels.sum(-1, keepdim=True)
            n_known = known.sum(1, keepdim=True)
            weight = weight + (MAX_WEIGHT - weight) * n_known / (n_known + len(log_prior))
            worth, query_prior = worth.maximum(known), self.class_shares(labels)[0].log()
        is_skewed = torch.arange(2, device=queries.device).view(2, 1, 1, 1) == 1

        def likelihoods(z: Tensor, logits: Tensor, means: Tensor, variance: Tensor) -> Tensor:
            of_the_base = (self.sharpness * logits).log_softmax(-1) - log_prior
            return of_the_base.lerp(_log_density(z, means, variance), weight)

        def responsibilities(logits: Tensor) -> Tensor:
            return logits.softmax(-1) if labels is None else logits.softmax(-1).lerp(labels, known)

        def log_shares(members: Tensor) -> Tensor:
            return (members.sum(-2, keepdim=True) + 0.01 * len(log_prior) * self.prior).log()

        variance = (1 + self.shared + self.own).expand_as(self.means)
        scores, shares = likelihoods(context, context_logits, self.means, variance), log_prior
        for _ in range(SHARE_ROUNDS):
            shares = log_shares(responsibilities(scores + shares) * counted)
        for number in range(ROUNDS):
            chances = responsibilities(scores + shares.where(is_skewed, log_prior))
            members, shares = chances * worth, log_shares(chances * counted)
            n = members.sum(-2)[..., None] + 1e-6
            centres = members.mT @ context / n
            moves, noise = centres - self.means, self.own + 1 / n
            shared_variance = 1 / (1 / self.shared + (1 / noise).sum(-2, keepdim=True))
            shared_move = shared_variance * (moves / noise).sum(-2, keepdim=True)
            gain = self.own / noise * (is_skewed | (number >= SHARED_ROUNDS))
            means = self.means + shared_move.lerp(moves, gain)
            variance = 1 + (1 - gain) ** 2 * shared_variance + (1 - gain) * self.own
            scores = likelihoods(context, context_logits, means, variance)

        misfit = members.mT @ context**2 - n * centres**2 + (n * noise).log() + moves**2 / noise
        of_the_move = (self.shared / shared_variance).log() - shared_move**2 / shared_variance
        evidence = -(misfit.sum((-2, -1)) + of_the_move.sum((-2, -1))) / (2 * TEMPERATURE)
        evidence += self._evidence_of_counts(n[..., 0]).logsumexp(0)
        evidence -= members.xlogy(chances).sum((-2, -1))
        answers = (likelihoods(queries, query_logits, means, variance) + query_prior).log_softmax(
            -1
        )
        return (answers + evidence.log_softmax(0)[..., None, None]).logsumexp(0)

    def class_shares(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """[contexts, 1, classes]: what one-hot labels suggest; and the chance of a skew."""
        counts = labels.sum(1, keepdim=True)
        chances = self._evidence_of_counts(counts).softmax(0)[..., None]
        totals = torch.stack(
            [counts + each * len(self.prior) * self.prior for each in CONCENTRATIONS]
        )
        return (chances * totals / totals.sum(-1, keepdim=True)).sum(0), 1 - chances[-1]

    def _evidence_of_counts(self, counts: Tensor) -> Tensor:
        """Under each of `CONCENTRATIONS`, on a new first axis."""

        def under(alpha: Tensor) -> Tensor:
            whole = alpha.sum().lgamma() - (alpha + counts).sum(-1).lgamma()
            return whole + ((alpha + counts).lgamma() - alpha.lgamma()).sum(-1)

        found = [under(each * len(self.prior) * self.prior) for each in CONCENTRATIONS]
        return torch.stack(found)


def _log_density(z: Tensor, means: Tensor, variance: Tensor) -> Tensor:
    """Tempered. Of z [..., rows, dims] under each of [..., classes, dims]."""
    constant = (means**2 / variance + variance.log()).sum(-1)[..., None, :]
    return (2 * z @ (means / variance).mT - z**2 @ (1 / variance).mT - constant) / (2 * TEMPERATURE)


def _sums(values: Tensor, groups: Tensor) -> Tensor:
    return values.new_zeros(int(groups.max()) + 1, values.shape[1]).index_add_(0, groups, values)


def _whitening(residuals: Tensor) -> Tensor:
    """By their covariance, shrunk as Ledoit and Wolf do."""
    count, dims = max(1, len(residuals)), residuals.shape[1]
    covariance = residuals.T @ residuals / count
    even = covariance.trace() / dims * torch.eye(dims, dtype=residuals.dtype)
    noise = (residuals.square().sum(1).square().sum() / count - covariance.square().sum()) / count
    share = (noise / (covariance - even).square().sum()).nan_to_num(1).clamp(0, 1)
    values, vectors = torch.linalg.eigh(covariance.lerp(even, share))
    return vectors / (values + 1e-3 * values.mean() + 1e-6).sqrt()
