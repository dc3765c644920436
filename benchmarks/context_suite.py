"""Whether context helps, on a folder of datasets, with default settings throughout.

    python benchmarks/context_suite.py FOLDER [NAME ...] [--keep DIR]

Each dataset is an .npz with `x`, `label`, `domain` and `fold`. Each fold's domains are tested in
turn. It prints the tables of docs/results.md, and the time of a fit on one core.
`--methods auto` scores `ContextClassifier`, which chooses within each fold's training data.
"""

import argparse
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timing import verdict

import domainbed_icrm as icrm

SCENARIOS = ("iid", "skewed:alpha=0.1", "label_shift:alpha=0.1")
WITHOUT_CONTEXT = ("Linear", "Constant", "LinearModel", "ERM")
METHODS = (*WITHOUT_CONTEXT, "CentredLinear", "ContextNorm", "ICRM", "ICRM_Gaussian", "auto")
SIMPLE = ["Constant", "LinearModel", "CentredLinear"]
SIZES = [0, 10, 100]


def one_fold(file: dict[str, np.ndarray], fold: int, methods: list[str]) -> pd.DataFrame:
    x, y, tested = file["x"].astype(np.float32), file["label"], file["fold"] == fold
    data = icrm.Domains.from_arrays(x, y, file["domain"], np.where(tested, "test", "train"))
    models, tables = {}, []
    for name in methods:
        started = time.perf_counter()
        if name == "Linear":
            linear = make_pipeline(StandardScaler(), LogisticRegression(C=0.3, max_iter=500))
            models[name] = linear.fit(x[~tested], y[~tested])
        elif name == "auto":
            tables.append(by_the_estimator(x, y, file["domain"], tested).assign(fold=fold))
            continue
        elif name == "ICRM_Gaussian":
            models[name] = icrm.adapt(models["ERM"], name, source=data)
        else:
            models[name] = icrm.fit(name, data, progress=False)
        seconds = time.perf_counter() - started
        for scenario in SCENARIOS[: 1 if name in WITHOUT_CONTEXT else None]:
            scores = icrm.evaluate(models[name], data, SIZES, scenario, ["accuracy", "nll"])
            tables.append(scores.assign(method=name, fold=fold, seconds=seconds))
    return pd.concat(tables)


def by_the_estimator(x: np.ndarray, y: np.ndarray, domain: np.ndarray, tested: np.ndarray):
    started = time.perf_counter()
    fitted = icrm.ContextClassifier(n_jobs=1).fit(x[~tested], y[~tested], domain[~tested])
    seconds = time.perf_counter() - started
    print(f"auto chose {fitted.method_}:\n{fitted.comparison_.cells}", file=sys.stderr, flush=True)
    right = pd.Series(fitted.predict(x[tested], domain[tested]) == y[tested])
    scores = (100 * right.groupby(domain[tested]).mean()).rename_axis("environment")
    about = {"method": "auto", "scenario": "iid", "context": 100, "metric": "accuracy"}
    return scores.reset_index(name="value").assign(**about, seconds=seconds)


def markdown(table: pd.DataFrame, digits: int = 1) -> str:
    lines = [[table.index.name or "", *table.columns], ["---"] * (1 + table.shape[1])]
    lines += [[name, *(f"{v:.{digits}f}" for v in row)] for name, row in table.iterrows()]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines) + "\n"


def means(scores: pd.DataFrame, metric: str, scenario: str, size: int) -> pd.DataFrame:
    """Over domains. A method without context has the same score in every scenario."""
    is_in = (scores.scenario == scenario) | scores.method.isin(WITHOUT_CONTEXT)
    own = scores[is_in & (scores.metric == metric) & (scores.context == size)]
    table = own.pivot_table("value", "dataset", "method")
    return table[[name for name in METHODS if name in table]]


def report(scores: pd.DataFrame) -> bool:
    plain, skewed, shifted = (means(scores, "accuracy", name, 100) for name in SCENARIOS)
    nll = means(scores, "nll", "iid", 100)
    over_all = {
        "**Mean**": plain,
        "Mean, `skewed`": skewed,
        "Mean, `label_shift`": shifted,
        **{
            f"Mean, context {size}": means(scores, "accuracy", "iid", size) for size in SIZES[1::-1]
        },
    }
    summary = pd.DataFrame({label: table.mean() for label, table in over_all.items()}).T
    print(markdown(pd.concat([plain, summary]).rename_axis("Dataset")))
    print(markdown(skewed.rename_axis("Under `skewed`")))
    print(markdown(nll.rename_axis("NLL"), 2))
    seconds = scores.pivot_table("seconds", ["dataset", "fold"], "method")
    print(markdown(seconds.groupby("dataset").max()[plain.columns].rename_axis("Seconds")))
    if {"auto", *SIMPLE} <= set(plain):
        worst = (plain.auto - plain[SIMPLE].max(axis=1)).min()
        title = "auto over the best simple method, on its worst dataset (at least -1)"
        verdict(title, f"{worst:.2f}", worst >= -1)
    if set(METHODS[:-1]) - set(plain):
        return True
    gain = plain.ICRM_Gaussian - plain.ERM
    at_least = {
        "ERM": (plain.ERM.mean(), 76.5),
        "ICRM over ERM": ((plain.ICRM - plain.ERM).mean(), 2),
        "ICRM_Gaussian over ERM": (gain.mean(), 4),
        "The same, on its worst dataset": (gain.min(), -1.5),
        "The same, under skewed": ((skewed.ICRM_Gaussian - skewed.ERM).mean(), -0.5),
        "The same, under label_shift": ((shifted.ICRM_Gaussian - shifted.ERM).mean(), -0.5),
    }
    below = {
        "Seconds of the longest fit": (seconds[list(METHODS[:-1])].max().max(), 30),
        "Adapting against fitting": ((seconds.ICRM_Gaussian / seconds.ERM).max(), 1),
    }
    if "heart" in plain.index:
        at_least["ERM over Linear, on heart"] = (plain.ERM["heart"] - plain.Linear["heart"], -3)
        below["ERM's NLL on heart"] = (nll.ERM["heart"], 0.65)
    met = [verdict(f"{k} (at least {t})", f"{x:.2f}", x >= t) for k, (x, t) in at_least.items()]
    return all(
        met + [verdict(f"{k} (under {t})", f"{x:.2f}", x < t) for k, (x, t) in below.items()]
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="default: every file with labels")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS[:-1])
    parser.add_argument("--keep", type=Path, help="a folder that keeps each dataset's scores")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", icrm.IcrmWarning)
    wanted = {*args.methods, *["ERM"] * ("ICRM_Gaussian" in args.methods)}
    methods, found = [name for name in METHODS if name in wanted], []
    for path in [args.folder / f"{n}.npz" for n in args.names] or sorted(args.folder.glob("*.npz")):
        kept = args.keep and args.keep / f"{path.stem}.csv"
        if kept and kept.exists():
            found.append(pd.read_csv(kept))
        elif "label" in (file := dict(np.load(path))):
            scores = pd.concat([one_fold(file, fold, methods) for fold in np.unique(file["fold"])])
            found.append(scores.assign(dataset=path.stem))
            if kept:
                kept.parent.mkdir(parents=True, exist_ok=True)
                found[-1].to_csv(kept, index=False)
    return int(not report(pd.concat(found)))


if __name__ == "__main__":
    sys.exit(main())
