"""A comparison in words, for the terminal and for its page."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from domainbed_icrm.algorithms import CENTRED, CONSTANT
from domainbed_icrm.comparison.summary import LABELLED, OTHER, PLAIN, SKEWED, Summary
from domainbed_icrm.entries import MetricEntry
from domainbed_icrm.errors import decimals_for, listing, printable

if TYPE_CHECKING:
    from domainbed_icrm.comparison.verdict import Comparison

#: With fewer domains, only a very large gain can be told from chance.
FEW_DOMAINS = 6
#: The terminal shows at most so many notes, and so many features or domains.
MAX_NOTES, MAX_NAMES = 8, 40


@dataclass(frozen=True)
class Wording:
    found: Comparison

    def __str__(self) -> str:
        notes = [f"Note: {note}" for note in self.found.notes[:MAX_NOTES]]
        if len(self.found.notes) > MAX_NOTES:
            notes.append(f"`notes` has {len(self.found.notes) - MAX_NOTES} more.")
        about = [*self.about_the_data(MAX_NAMES), self._domains]
        parts = [
            _wrapped(self.heading),
            self.cells.to_string(),
            _wrapped(self.verdict),
            "\n".join(map(_wrapped, about)),
            "\n".join(map(_wrapped, notes)),
        ]
        return "\n\n".join(filter(None, parts))

    def number(self, value: float, sign: str = "") -> str:
        """With one decimal in percent, and otherwise with about four digits of the scores."""
        if math.isnan(value):
            return "none"
        return f"{value:{sign}.{self._decimals}f}"

    @cached_property
    def _decimals(self) -> int:
        return 1 if self.found.metric.percent else decimals_for(self.found.table.value)

    @property
    def heading(self) -> str:
        found, metric = self.found, self.found.metric
        count, total = f"{len(found.by_domain):,}", len(found.data.sizes)
        if len(found.by_domain) < total:
            count += f" of {total:,}"
        unit = " in percent" if metric.percent else ""
        direction = "" if metric.higher_is_better else " Lower is better."
        return (
            f"Mean {metric.name}{unit} over {count} held-out domains "
            f"({sum(found.data.sizes.values()):,} examples, {found.n_folds} folds).{direction}"
        )

    @property
    def cells(self) -> pd.DataFrame:
        found = self.found
        titles = _titles(found.context, found.labels)
        rows: dict[str, dict[str, str]] = {name: {} for name in found.scores.method.unique()}
        for (name, scenario, own_size), values in found.by_domain.items():
            rows[name][titles[scenario, own_size]] = self.number(found.mean(values))
        gain = f"Gain over {printable(found.baseline)}"
        for name in found.names:
            if found.pooled:
                rows[name]["Pooled"] = self.number(found.pooled[found.column(name)])
            rows[name][gain] = self._gain(name) if found.gains(name).any() else ""
        table = pd.DataFrame(list(rows.values()), list(map(printable, rows))).fillna("")
        return table[sorted(table, key=[*titles.values(), "Pooled", gain].index)]

    @property
    def verdict(self) -> str:
        found = self.found
        sentences = [*self._of_context(), *self._of_labels()]
        sentences += [*self._of_the_constant(), *self._of_the_data()]
        low, high, chance = found.expected
        way = found.with_labels_over(found.recommended)
        given = " with those labels" if way else ""
        sentences.append(
            f"At one new domain{given}, expect {found.metric.name} from {self.number(low)} to "
            f"{self.number(high)}, with a chance of {chance:.0%}."
        )
        if way in (None, found.recommended):
            return " ".join([*sentences, f"Use {found.recommended}."])
        return " ".join([*sentences, f"Use {way} with labels, and {found.recommended} without."])

    def about_the_data(self, most: int) -> Iterator[str]:
        """With at most so many features by name."""
        data = self.found.data
        if data.file:
            yield f"Data: {data.file}"
        if data.label:
            yield f"Label: {data.label!r}"
        if data.features:
            yield f"Features ({len(data.features):,}): {listing(map(repr, data.features), most)}"
        if data.left_out:
            reasons = (f"{name!r} {why}" for name, why in data.left_out.items())
            yield f"Left out: {listing(reasons, most)}"

    @property
    def _domains(self) -> str:
        found, name = self.found, self.found.recommended
        domains = found.domains.sort_values(name, ascending=found.metric.higher_is_better)
        own = zip(domains.index, domains.examples, domains[name][:MAX_NAMES], strict=False)
        shown = ", ".join(f"{site} ({size:,}; {self.number(score)})" for site, size, score in own)
        more = f". `domains` has all {len(domains):,}" if len(domains) > MAX_NAMES else ""
        return f"Domains (examples; {found.metric.name} of {name}), from the worst: {shown}{more}"

    def _gain(self, name: str, scenario: str = PLAIN) -> str:
        interval = self.found.interval(self.found.gains(name, scenario))
        gain, low, high = (self.number(value, "+") for value in interval)
        return f"{gain} ({low} to {high})"

    def _of_context(self) -> Iterator[str]:
        found = self.found
        if not found.with_context:
            yield "No method that reads context was tried."
            return
        leader = found.ranked(found.helped or found.with_context)[0]
        is_used = found.recommended in found.with_context
        name = found.recommended if is_used else leader
        gains = found.gains(name)
        unit = "points" if found.metric.percent else f"in {found.metric.name}"
        yield "Context helps." if found.helped else "There is no evidence that context helps."
        yield (
            f"Against {found.baseline}, the best method that reads none, the gain of {name} is "
            f"{self._gain(name)} {unit}. It is better in {(gains > 0).sum():,} of {len(gains):,} "
            "domains."
        )
        if found.mean(found.gains(leader) - gains) > 0:
            yield f"{leader} ties with it, but is less safe with a skewed context or none."
        if not found.helped:
            yield from self._of_no_evidence(gains)
        has_skewed = found.column(name, SKEWED) in found.by_domain
        if is_used and has_skewed and found.mean(found.gains(name, SKEWED)) < 0:
            yield (
                f"With a skewed context the gain is {self._gain(name, SKEWED)}, so give it a fair "
                "sample of the domain."
            )

    def _of_no_evidence(self, gains: pd.Series) -> Iterator[str]:
        found = self.found
        if found.interval(gains).low > 0:
            yield "But it is not clearly worse with another domain's context."
        may_be_unseen = len(gains) < 2 * FEW_DOMAINS and found.mean(gains) > 0
        if may_be_unseen or len(gains) < FEW_DOMAINS:
            scores = pd.DataFrame({name: found.signed(name) for name in found.names})
            by_leader = scores.groupby(scores.idxmax(axis=1))
            led = (f"{name} led in {', '.join(own.index)}" for name, own in by_leader)
            yield f"With only {len(gains)} domains, a real gain could go unseen. {'; '.join(led)}."
        if found.recommended != found.baseline:
            yield f"Still, every method without context loses to {CENTRED}."

    def _of_labels(self) -> Iterator[str]:
        found = self.found
        if not found.ways_with_labels:
            return
        leader, *others = found.ways_with_labels
        gains = found.signed(leader, LABELLED) - found.signed(found.recommended)
        gain, low, high = (self.number(value, "+") for value in found.interval(gains))
        yield (
            f"With {found.labels} labelled rows of a new domain, {leader} gains {gain} ({low} to "
            f"{high}) over {found.recommended} without any."
        )
        scores = [found.mean(found.by_domain[found.column(name, LABELLED)]) for name in others]
        named = (f"{name} has {self.number(own)}" for name, own in zip(others, scores, strict=True))
        yield f"With the same labels, {' and '.join(named)}."

    def _of_the_constant(self) -> Iterator[str]:
        found = self.found
        if CONSTANT not in found.names:
            return
        what = "a constant, which predicts the training mean or the commonest class"
        leads = {name: found.signed(name) - found.signed(CONSTANT) for name in found.names}
        better = [n for n, own in leads.items() if found.interval(own).low > 0 or (own > 0).all()]
        if found.ranked(found.names)[0] == CONSTANT:
            yield f"Nothing beats {what}."
        elif not better:
            yield f"Nothing clearly beats {what}."
        elif found.recommended not in (*better, CONSTANT):
            yield f"{found.recommended} does not clearly beat {what}."

    def _of_the_data(self) -> Iterator[str]:
        found = self.found
        if found.pooled:
            sign = 1 if found.metric.higher_is_better else -1
            leader = max(found.names, key=lambda name: sign * found.pooled[found.column(name)])
            if leader != found.recommended:
                yield f"Pooled over all examples, {leader} leads."
        for name, share in list(found.data.strong.items())[:1]:
            others = list(map(repr, found.data.strong))[1:]
            also = f", and {listing(others, 3)} most of it too" if others else ""
            yield (
                f"The column {name!r} alone explains {share:.0%} of the target{also}. Drop any "
                "column that will not be known before the target is."
            )


def early_rows(scores: pd.DataFrame, data: Summary, metric: MetricEntry, labels: int) -> list[str]:
    """A line for each method that has finished, while others still run."""
    titles, lines = _titles(scores.context.max(), labels), []
    for name, own in scores.dropna().groupby("method", sort=False):
        cells = []
        for column, rows in own.set_index("domain").groupby(["scenario", "context"], sort=False):
            mean = (data.weights(rows.index) * rows.value).sum()
            cells.append(f"{titles[column]} {mean:{'.1f' if metric.percent else '.4g'}}")
        lines.append(f"{printable(name):14} {metric.name}: {', '.join(cells)}")
    return lines


def _titles(size: int, labels: int) -> dict[tuple[str, int], str]:
    titles = {(PLAIN, 0): "No context"}
    titles.setdefault((PLAIN, size), f"Context {size}")
    titles |= {(SKEWED, size): "Skewed", (OTHER, size): "Another's"}
    return titles | {(LABELLED, size): f"With {labels} labels"}


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), 100, break_on_hyphens=False)
