"""The processor time of `compare` and of default fits, against an earlier release's.

    python benchmarks/against_release.py FOLDER PYTHON

FOLDER holds the suite's .npz files, and PYTHON's environment has the release. Each measurement has
a process of its own, whose imports are not counted; those of its workers are. The two sides take
turns, since a shared machine's speed drifts.
"""

import argparse
import json
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from joblib.externals.loky import get_reusable_executor
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.model_selection import GroupKFold, cross_val_score
from threadpoolctl import threadpool_limits
from timing import in_new_process, verdict

import domainbed_icrm as icrm

COMPARED, FITTED = ("emg_uci", "school"), ("ERM", "ICRM")
TURNS = 2


def processor_seconds() -> float:
    """Of this process, and of its children that have ended."""
    return sum(os.times()[:4])


def domains_of(file: dict[str, np.ndarray], split: np.ndarray | None = None) -> icrm.Domains:
    if "label" in file:
        return icrm.Domains.from_arrays(file["x"], file["label"], file["domain"], split)
    return icrm.Domains.from_arrays(file["x"], file["target"], file["domain"], task="regression")


def comparing(path: Path) -> dict[str, float]:
    data, compare = domains_of(dict(np.load(path))), icrm.compare
    started = processor_seconds()
    table = compare(data).table
    get_reusable_executor().shutdown()
    plain = table.value[table.scenario == "plain"]
    best = plain.max() if table.metric[0] == "accuracy" else plain.min()
    return {"seconds": processor_seconds() - started, "best": best}


def fitting(folder: Path) -> dict[str, float]:
    """On the first fold of each dataset with classes."""
    seconds = dict.fromkeys(FITTED, 0.0)
    files = [dict(np.load(path)) for path in sorted(folder.glob("*.npz"))]
    for number, file in enumerate(file for file in files if "label" in file):
        data = domains_of(file, np.where(file["fold"] == 0, "test", "train"))
        if not number:
            icrm.fit("ERM", data, steps=1)  # The first optimizer imports much of torch.
        for name in FITTED:
            started = processor_seconds()
            icrm.fit(name, data)
            seconds[name] += processor_seconds() - started
    return seconds


def cross_validating(path: Path) -> float:
    file = np.load(path)
    y = file["label" if "label" in file else "target"]
    trees = HistGradientBoostingClassifier() if "label" in file else HistGradientBoostingRegressor()
    started = processor_seconds()
    with threadpool_limits(1):  # On data this small, more threads mostly wait.
        cross_val_score(trees, file["x"], y, groups=file["domain"], cv=GroupKFold(4))
    return processor_seconds() - started


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("python")
    args = parser.parse_args()

    def then_and_now(path: Path, **variables: str) -> list[pd.Series]:
        measure = partial(in_new_process, "against_release.py", path, env=os.environ | variables)
        turns = [(measure(python=args.python), measure()) for _ in range(TURNS)]
        return [pd.DataFrame(side).mean() for side in zip(*turns, strict=True)]

    met = []
    for name in COMPARED:
        path = args.folder / f"{name}.npz"
        then, now = then_and_now(path)
        ratio, in_trees = now["seconds"] / then["seconds"], now["seconds"] / cross_validating(path)
        figure = f"{then['seconds']:.0f} -> {now['seconds']:.0f} s, {ratio:.2f}x"
        met.append(verdict(f"compare on {name} (at most 0.5x)", figure, ratio <= 0.5))
        print(f"  {in_trees:.0f} cross-validations of boosted trees")
        print(f"  best score {then['best']:.2f} -> {now['best']:.2f}")
    then, now = then_and_now(args.folder, OMP_NUM_THREADS="1")
    for name in FITTED:
        ratio = now[name] / then[name]
        figure = f"{then[name]:.0f} -> {now[name]:.0f} s, {ratio:.2f}x"
        met.append(verdict(f"fit of {name} (at most 0.67x)", figure, ratio <= 2 / 3))
    return int(not all(met))


if __name__ == "__main__":
    warnings.simplefilter("ignore", icrm.IcrmWarning)
    if len(sys.argv) == 2 and (given := Path(sys.argv[1])).exists():
        print(json.dumps(fitting(given) if given.is_dir() else comparing(given)))
    else:
        sys.exit(main())
