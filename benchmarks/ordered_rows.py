"""What `predict(domain=, order=)` costs against the call without an order, on one thread.

python benchmarks/ordered_rows.py
"""

import sys
import warnings
from functools import partial

import numpy as np
import torch
from timing import median_seconds, verdict
from torch.utils.flop_counter import FlopCounterMode

import domainbed_icrm as icrm

N_SITES, WIDTH = 10, 24
MOST = {"ContextNorm": 3, "CentredLinear": 3, "ICRM": None}


def rows(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    site = np.arange(count) % N_SITES
    x = rng.normal(size=(count, WIDTH))
    return x + rng.normal(size=(N_SITES, WIDTH))[site], x[:, :6].argmax(1), site


def multiplications(call: partial) -> int:
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops() // 2


def main() -> int:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", icrm.IcrmWarning)
    x, y, site = rows(5000)
    met = []
    for name, most in MOST.items():
        model = icrm.fit(name, icrm.Domains.from_arrays(x, y, site), steps=5)
        unordered = partial(model.predict, x, domain=site)
        ordered = partial(unordered, order=np.arange(len(x)))
        seconds = median_seconds(ordered)
        ratio = seconds / median_seconds(unordered)
        figure = f"{ratio:.1f}x, {1e6 * seconds / len(x):.0f} microseconds a row"
        if most:
            met.append(verdict(f"{name}, ordered (at most {most}x)", figure, ratio <= most))
        else:
            work = multiplications(ordered) / multiplications(unordered)
            print(f"{name}, ordered: {figure}, with {work:.1f}x the multiplications")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
