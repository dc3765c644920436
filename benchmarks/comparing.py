"""How long `domainbed-icrm compare` takes, and how often it claims a gain where there is none.

python benchmarks/comparing.py FILE [FILE ...]
python benchmarks/comparing.py --without_shift 40
"""

import argparse
import subprocess
import sys
import time
import warnings

import numpy as np
from timing import verdict

import domainbed_icrm as icrm


def without_shift(seed: int) -> icrm.Domains:
    """All rows are from one distribution. Half of the datasets are beyond a linear model."""
    rng = np.random.default_rng(seed)
    n_domains, size = rng.choice([4, 6, 12, 30]), rng.choice([40, 120])
    width, n_classes = rng.choice([4, 10]), rng.choice([2, 3])
    x = rng.normal(size=(n_domains * size, width))
    bent = np.abs(x) if seed % 2 else x
    scores = (bent - bent.mean(0)) @ rng.normal(size=(width, n_classes))
    y = (scores + 0.5 * rng.gumbel(size=scores.shape)).argmax(1)
    return icrm.Domains.from_arrays(x, y, np.arange(len(x)) % n_domains)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*")
    parser.add_argument("--without_shift", type=int, default=0, metavar="N")
    parser.add_argument("--jobs", type=int)
    args = parser.parse_args()
    for file in args.files:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "domainbed_icrm", "compare", file], check=True)
        print(f"\n{file}: {time.perf_counter() - started:.0f} s\n", flush=True)
    warnings.simplefilter("ignore", icrm.IcrmWarning)
    claims = 0
    for seed in range(args.without_shift):
        found = icrm.compare(without_shift(seed), jobs=args.jobs)
        print(seed, found.verdict, flush=True)
        claims += bool(found.helped)
    figure, is_rare = f"{claims} of {args.without_shift}", claims <= 0.075 * args.without_shift
    return int(
        args.without_shift and not verdict("False claims (at most 3 in 40)", figure, is_rare)
    )


if __name__ == "__main__":
    sys.exit(main())
