"""Time and peak memory to a job's first step, on tables of 100,000 and 1,000,000 rows.

python benchmarks/table_scaling.py
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from timing import in_new_process, peak_megabytes

from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.train.training import Training


def table(n_rows: int) -> pd.DataFrame:
    """100 domains; 20 columns of numbers, a twentieth of them missing; 5 of 10 categories."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(n_rows, 20)).round(4)
    frame = pd.DataFrame(np.where(rng.random(values.shape) < 0.05, np.nan, values)).add_prefix("x")
    for number in range(5):
        frame[f"kind{number}"] = rng.choice([f"kind {k}" for k in range(10)], n_rows)
    return frame.assign(label=rng.integers(2, size=n_rows), domain=rng.integers(100, size=n_rows))


def first_step(path: str) -> dict[str, float]:
    before, started = peak_megabytes(), time.perf_counter()
    args = JobArgs(path, "TableDomains", "ICRM", hparams='{"preset": "quick"}')
    training = Training(args.experiment(), torch.device("cpu"))
    assert training.original.overlap  # A job compares its splits before it starts.
    training.step(0)
    return {"seconds": time.perf_counter() - started, "megabytes": peak_megabytes() - before}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("csv", "parquet"):
            found = []
            for n_rows in (100_000, 1_000_000):
                path = Path(folder, f"table.{kind}")
                in_new_process("table_scaling.py", path, n_rows)  # A child inherits our peak.
                found.append(in_new_process("table_scaling.py", path))
                figures = f"{found[-1]['seconds']:.1f} s, {found[-1]['megabytes']:.0f} MB more"
                print(f"{kind}, {n_rows:,} rows ({path.stat().st_size >> 20} MB): {figures}")
            print("  " + ", ".join(f"{found[1][k] / found[0][k]:.1f}x the {k}" for k in found[0]))


if __name__ == "__main__":
    if len(sys.argv) == 3:
        save = getattr(table(int(sys.argv[2])), f"to_{Path(sys.argv[1]).suffix[1:]}")
        print(json.dumps(save(sys.argv[1], index=False)))
    elif len(sys.argv) == 2:
        print(json.dumps(first_step(sys.argv[1])))
    else:
        main()
