"""Regression on a folder of datasets, with default settings throughout.

    python benchmarks/regression_suite.py FOLDER [NAME ...]

Each dataset is an .npz with `x`, `target`, `domain`, `fold` and maybe `order`. Each fold's domains
are tested in turn. It prints the table of docs/results.md: the RMSE over all test rows.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from context_suite import markdown
from timing import verdict

import domainbed_icrm as icrm

METHODS = ("LinearModel", "BoostedTrees", "ERM", "ContextNorm", "ARM_CML", "ICRM")
#: ICRM's RMSE, at most, as a share of the lower of ERM's and the trees'.
TARGETS = {"battery": 0.8, "beijing_air": 1}


def errors(file: dict[str, np.ndarray]) -> dict[str, float]:
    squares = dict.fromkeys([*METHODS, "ICRM, context 0"], 0.0)
    for fold in np.unique(file["fold"]):
        tested = file["fold"] == fold
        columns = (file["target"], file["domain"], np.where(tested, "test", "train"))
        data = icrm.Domains.from_arrays(file["x"], *columns, file.get("order"), task="regression")
        for name in METHODS:
            model = icrm.fit(name, data, context_sizes=[100], progress=False)
            scores = icrm.evaluate(model, data, [0, 100], metrics="rmse")
            without, given = scores.value[scores.metric == "pooled_rmse"] ** 2 * tested.mean()
            squares[name] += given
            squares["ICRM, context 0"] += without * (name == "ICRM")
    return {name: total**0.5 for name, total in squares.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="default: every file with targets")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", icrm.IcrmWarning)
    paths = [args.folder / f"{n}.npz" for n in args.names] or sorted(args.folder.glob("*.npz"))
    files = {path.stem: dict(np.load(path)) for path in paths}
    table = pd.DataFrame({name: errors(f) for name, f in files.items() if "target" in f}).T
    print(markdown(table.rename_axis("Dataset"), 4))
    shares = table.ICRM / table[["ERM", "BoostedTrees"]].min(axis=1)
    met = [
        verdict(f"ICRM's share, {name} (at most {t})", f"{shares[name]:.3f}", shares[name] <= t)
        for name, t in TARGETS.items()
        if name in shares
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
