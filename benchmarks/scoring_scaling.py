"""Scoring at the limit of classes, and a whole fit and evaluation as the domains grow.

python benchmarks/scoring_scaling.py
"""

import json
import sys
import time
import warnings

import numpy as np
from timing import in_new_process, peak_megabytes, verdict

import domainbed_icrm as icrm

CLASSES = 100_000


def many_classes(method: str) -> None:
    """As many test rows as classes, in one domain, with every built-in metric."""
    rng = np.random.default_rng(0)
    y = np.concatenate([np.arange(CLASSES), rng.integers(CLASSES, size=200)])
    x, site = rng.normal(size=(len(y), 8)), (np.arange(len(y)) >= CLASSES) * (1 + y % 2)
    trained = icrm.Domains.from_arrays(
        x[::-1] + 1, y, 1 + np.arange(len(y)) % 2, task="classification"
    )
    model = icrm.fit(method, trained, preset="quick", steps=1, train_holdout=False)
    data = icrm.Domains.from_arrays(x, y, site, test=0, task="classification")
    icrm.evaluate(model, data, [0, 100])


def many_domains(count: str) -> None:
    """All of them share one row, and a fifth are for testing."""
    n = 20 * int(count)
    x, site = np.random.default_rng(0).normal(size=(n, 8)), np.arange(n) // 20
    x[::20] = x[0]
    tests = range(0, int(count), 5)
    data = icrm.Domains.from_arrays(x, x[:, 0] > 0, site, test=tests, drop_copies=False)
    model = icrm.fit("ICRM", data, preset="quick", steps=1, context_sizes=[0, 10])
    icrm.evaluate(model, data, seen="mark")


def main() -> int:
    met = []
    for method in ("ERM", "ICRM"):
        found = in_new_process("scoring_scaling.py", "many_classes", method)
        figure = f"{found['peak'] / 1024:.2f} GiB, {found['seconds']:.0f} s"
        met.append(
            verdict(f"100,000 x 100,000, {method} (under 4 GiB)", figure, found["peak"] < 4096)
        )
    few, many = (in_new_process("scoring_scaling.py", "many_domains", n) for n in (1000, 10_000))
    for name in ("seconds", "megabytes"):
        figure = f"{few[name]:.1f} -> {many[name]:.1f}, {many[name] / few[name]:.1f}x"
        met.append(
            verdict(f"10x the domains: {name} (at most 12x)", figure, many[name] <= 12 * few[name])
        )
    return int(not all(met))


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(main())
    warnings.simplefilter("ignore", icrm.IcrmWarning)
    many_domains("10")  # So that no import is counted.
    before, started = peak_megabytes(), time.perf_counter()
    {"many_classes": many_classes, "many_domains": many_domains}[sys.argv[1]](sys.argv[2])
    found = {"seconds": time.perf_counter() - started, "peak": peak_megabytes()}
    print(json.dumps(found | {"megabytes": found["peak"] - before}))
