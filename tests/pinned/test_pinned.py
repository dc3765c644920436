"""Every built-in method and preset still computes what it did."""

import json

import pytest

from domainbed_icrm.storage import migrate
from tests.pinned.measure import CASES, VALUES

PINNED = json.loads(VALUES.read_text())
#: Processors and versions of torch round differently.
TOLERANCES = {
    "losses": {"rel": 2e-4},
    "logits": {"rel": 1e-3, "abs": 1e-4},
    "accuracies": {"abs": 0.15},
}


def case(name):
    """The preset `release` has the largest networks, so `make test` runs it for ICRM alone."""
    kind, *words = name.split()
    is_large = kind in ("losses", "logits") and words[1] == "release" and words[0] != "ICRM"
    return pytest.param(name, marks=pytest.mark.release if is_large else ())


@pytest.mark.slow
@pytest.mark.parametrize("name", [case(name) for name in PINNED])
def test_pinned_values_are_reproduced(name, tmp_path):
    kind, found, expected = name.split()[0], CASES[name](tmp_path), PINNED[name]
    if kind in TOLERANCES:
        assert found == pytest.approx(expected, **TOLERANCES[kind])
    elif kind == "hyperparameters":  # Later ones may be added.
        for method, values in expected.items():
            for key, value in migrate.without_retired(values).items():
                assert found[method][key] == pytest.approx(value), (method, key)
    else:
        assert found == expected
