"""How long a program that only predicts takes to start, and to answer one query.

python benchmarks/serving.py
"""

import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np
import torch
from timing import median_seconds, verdict

import domainbed_icrm as icrm

PROGRAMS = ("import torch", "import domainbed_icrm as i; i.load('m').predict([[0.0] * 24])")


def seconds_of(program: str, folder: str) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], cwd=folder, check=True)
    return time.perf_counter() - started


def main() -> int:
    torch.set_num_threads(1)
    x = np.random.default_rng(0).normal(size=(1000, 24))
    data = icrm.Domains.from_arrays(x, x[:, 0] > 0, np.arange(1000) % 5)
    for preset in ("quick", "tuned"):
        model = icrm.fit("ICRM", data, preset=preset, steps=1)
        anew = median_seconds(lambda model=model: model.predict(x[:1], x[1:101]), 500)
        model.observe(x[1:101])
        once = median_seconds(lambda model=model: model.predict(x[:1]), 500)
        print(
            f"A query, {preset}: {1e3 * anew:.2f} ms with its context, {1e3 * once:.2f} ms after it"
        )
    with tempfile.TemporaryDirectory() as folder:
        model.save(f"{folder}/m")
        rounds = [[seconds_of(program, folder) for program in PROGRAMS] for _ in range(7)]
    bare, ours = map(statistics.median, zip(*rounds, strict=True))
    figure = f"{ours:.2f} s against {bare:.2f} s, {ours / bare:.2f}x"
    return int(
        not verdict("Load and predict (at most 1.5x torch's import)", figure, ours <= 1.5 * bare)
    )


if __name__ == "__main__":
    sys.exit(main())
