"""How the time and memory of `compare`, `fit` and ordered prediction grow with ten times the rows.

python benchmarks/row_scaling.py
"""

import json
import sys
import time
import warnings
from functools import partial

import numpy as np
import torch
from ordered_rows import rows
from timing import in_new_process, peak_megabytes, verdict

import domainbed_icrm as icrm

SIZES, MOST = (5000, 50_000), 11


def measured(work: str, count: int) -> dict[str, float]:
    """The memory is the whole process's, with its libraries."""
    x, y, site = rows(count)
    data = icrm.Domains.from_arrays(x, y, site)
    model = icrm.fit("ICRM", data, steps=1)
    calls = {
        "compare": partial(icrm.compare, data, jobs=1),
        "fit": partial(icrm.fit, "ICRM", data),
        "predict": partial(model.predict, x, domain=site, order=np.arange(count)),
    }
    started = time.process_time()
    calls[work]()
    return {"time": time.process_time() - started, "memory": peak_megabytes()}


def main() -> int:
    met = []
    for work in ("compare", "fit", "predict"):
        small, large = (in_new_process("row_scaling.py", work, count) for count in SIZES)
        for cost in small:
            ratio = large[cost] / small[cost]
            figure = f"{small[cost]:.1f} -> {large[cost]:.1f}, {ratio:.1f}x"
            met.append(verdict(f"{work}: {cost} (at most {MOST}x)", figure, ratio <= MOST))
    return int(not all(met))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", icrm.IcrmWarning)
    if len(sys.argv) == 3:
        print(json.dumps(measured(sys.argv[1], int(sys.argv[2]))))
    else:
        sys.exit(main())
