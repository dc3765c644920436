"""From scores to words."""

import numpy as np
import pandas as pd
import pytest

from domainbed_icrm import registry
from domainbed_icrm.comparison.summary import Summary
from domainbed_icrm.comparison.verdict import Comparison
from tests.report.test_page import NAME, Page


def comparison(baseline, with_context, metric="accuracy", domains=None, sizes=None, **plain):
    """`with_context` has each method's scores: plain, with another's context, and skewed."""
    domains = domains or [f"d{number}" for number in range(len(baseline))]
    columns = {(name, "plain", 0): own for name, own in (plain | {"ERM": baseline}).items()}
    for name, own in with_context.items():
        keys = [(name, scenario, 100) for scenario in ("plain", "other", "skewed")]
        columns |= {(name, "plain", 0): baseline} | dict(zip(keys, own, strict=False))
    lines = [
        (name, domain, *rest, value)
        for (name, *rest), values in columns.items()
        for domain, value in zip(domains, values, strict=True)
    ]
    scores = pd.DataFrame(lines, columns=["method", "domain", "scenario", "context", "value"])
    names = {name: name for name in [*plain, "ERM", *with_context]}
    summary = Summary(dict(zip(domains, sizes or [100] * len(domains), strict=True)))
    return Comparison(scores, names, registry.metric(metric), 4, 0, summary, [], {}, None)


BASE = np.array([70.0, 75, 60, 80, 65, 72])
BETTER = BASE + np.array([5, 6, 4, 7, 5, 3])


def test_a_gain_that_needs_the_domains_own_context_is_claimed():
    found = comparison(BASE, {"ICRM": [BETTER, BASE - 1, BASE - 2]})
    assert found.verdict.startswith("Context helps.")
    assert "better in 6 of 6" in found.verdict
    assert "With a skewed context the gain is -2.0" in found.verdict
    row = found.table.query("method == 'ICRM' and scenario == 'plain' and context == 100").iloc[0]
    # Student's t at 95% with 5 degrees of freedom, times the standard error.
    assert (row.gain, row.high - row.gain) == pytest.approx((5, 2.015 * 0.57735), 1e-3)
    assert found.best == "ICRM"


def test_a_better_network_is_not_taken_for_a_gain_from_context():
    found = comparison(BASE, {"ICRM": [BETTER, BETTER + np.array([1, -1] * 3)]})
    assert "no evidence that context helps" in found.verdict
    assert (found.best, found.highest) == ("ERM", "ICRM")


def test_a_lower_error_is_the_gain():
    assert comparison(BETTER, {"ICRM": [BASE, BETTER]}, "rmse").best == "ICRM"
    assert comparison(BASE, {"ICRM": [BETTER, BASE]}, "rmse").best == "ERM"


def test_tiny_domains_do_not_overturn_what_large_ones_show():
    base, better = np.r_[BASE, 100, 100], np.r_[BETTER, 50, 0]
    found = comparison(base, {"ICRM": [better, base - 1]}, sizes=[5000] * 6 + [1, 1])
    assert found.verdict.startswith("Context helps.")
    assert not comparison(base, {"ICRM": [better, base - 1]}).helped


def test_of_methods_that_tie_the_safest_is_chosen():
    noise = np.array([2, -2, 1, -1, 0, 0])
    methods = {"Frail": [BETTER + noise + 0.5, BASE, BASE - 30], "Safe": [BETTER, BASE, BASE]}
    found = comparison(BASE, methods)
    assert (found.best, found.highest) == ("Safe", "Safe")
    assert "Frail ties with it" in found.verdict
    methods["Frail"][0] = BETTER + noise + 3
    assert comparison(BASE, methods).best == "Frail"


def test_with_few_domains_it_names_each_ones_leader_and_nothing_that_loses_to_centring():
    errors = np.array([0.2, 0.3, 0.9])
    found = comparison(errors, {"CentredLinear": [[0.1, 0.31, 0.1], errors]}, "rmse")
    assert found.verdict.startswith("There is no evidence")
    assert "CentredLinear led in d0, d2; ERM led in d1." in found.verdict
    assert found.best == "CentredLinear"


def test_with_three_domains_the_highest_leaves_a_linear_model_only_for_a_lead_in_each():
    linear = np.array([70.0, 70, 70])
    assert (
        comparison(linear + np.array([30, -3, 1]), {}, LinearModel=linear).highest == "LinearModel"
    )
    assert comparison(linear + np.array([5, 3, 1]), {}, LinearModel=linear).highest == "ERM"


def test_it_says_when_nothing_beats_a_constant():
    found = comparison(BASE, {"ICRM": [BASE - 1, BASE]}, Constant=BETTER)
    assert "Nothing beats a constant" in found.verdict
    assert (found.best, found.highest) == ("Constant", "Constant")
    close = comparison(BASE, {}, Constant=BASE + np.array([2, -2, 1, -1, 0, -1]))
    assert "Nothing clearly beats a constant" in close.verdict
    assert "constant" not in comparison(BETTER, {}, Constant=BASE).verdict


@pytest.mark.slow
def test_many_methods_make_a_false_claim_no_likelier():
    rng, claims = np.random.default_rng(0), 0
    for _ in range(100):
        # The control is no help here, so the first test alone must hold the rate.
        methods = {f"M{k}": [BASE + rng.normal(size=6), BASE - 99] for k in range(8)}
        claims += bool(comparison(BASE, methods).helped)
    assert 1 <= claims <= 10  # Without the allowance it would be about 34.


def test_the_page_needs_no_other_file_and_names_stay_text(tmp_path):
    found = comparison(BASE, {NAME: [BETTER, BASE]}, domains=[NAME, *"abcde"])
    page = Page(found.to_html(tmp_path / "page.html").read_text())
    assert NAME in page.texts
    assert found.verdict in page.texts
    assert not page.all("script") + page.all("link")
    assert [image["src"][:15] for image in page.all("img")] == ["data:image/png;"]
