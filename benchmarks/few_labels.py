"""What a few labels at a new site buy, on a folder of datasets, with default settings throughout.

    python benchmarks/few_labels.py FOLDER [NAME ...] [--figure FILE]

The datasets are those of context_suite.py and regression_suite.py. It prints the tables of
docs/results.md, and the time that observing and answering take on one thread.
"""

import argparse
import sys
import timeit
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from context_suite import markdown
from matplotlib.figure import Figure
from timing import verdict

import domainbed_icrm as icrm

OURS, RIVAL, SHIFT = "ICRM_Gaussian", "FineTune", "label_shift:alpha=0.3"
COUNTS = {"classification": (0, 5, 10, 20, 50), "regression": (0, 1, 5, 20)}


def simulated() -> dict[str, np.ndarray]:
    """60 sites, whose offsets are as large as the noise."""
    rng, site = np.random.default_rng(0), np.arange(6000) // 100
    x = rng.normal(size=(len(site), 5))
    target = x[:, 0] + np.sin(2 * x[:, 1]) + rng.normal(size=60)[site] + rng.normal(size=len(site))
    return {"x": x, "target": target, "domain": site, "fold": site % 3}


def folds(file: dict[str, np.ndarray]) -> Iterator[tuple[icrm.Domains, np.ndarray]]:
    task = "classification" if "label" in file else "regression"
    x, y = file["x"].astype(np.float32), file.get("label", file.get("target"))
    for fold in np.unique(file["fold"]):
        tested = file["fold"] == fold
        keys = file["domain"], np.where(tested, "test", "train"), file.get("order")
        yield icrm.Domains.from_arrays(x, y, *keys, task=task), tested


def scores(file: dict[str, np.ndarray]) -> pd.DataFrame:
    """Each domain's accuracy; or each fold's share of the mean squared error."""
    tables = []
    for data, tested in folds(file):
        base = icrm.fit("ERM", data, progress=False)
        cases = [(count, None) for count in COUNTS[data.task.name]]
        for name in (OURS, RIVAL):
            model = icrm.adapt(base, name, source=data)
            for count, scenario in [*cases, (10, SHIFT)] if "label" in file else cases:
                found = icrm.evaluate(model, data, [100], scenario, data.task.metric, labels=count)
                found = found[found.metric.isin(["accuracy", "pooled_rmse"])]
                value = found.value if "label" in file else found.value**2 * tested.mean()
                tables.append(found.assign(method=name, labels=count, value=value))
    return pd.concat(tables)


def milliseconds(file: dict[str, np.ndarray]) -> float:
    data, tested = next(folds(file))
    model = icrm.adapt(icrm.fit("ERM", data, steps=50, progress=False), OURS, source=data)
    x, labels = file["x"][tested], np.where(np.arange(100) < 10, file["label"][tested][:100], None)

    def serve() -> None:
        model.reset().observe(x[:100], labels).predict_proba(x[100:200])

    return 1000 * float(np.median(timeit.repeat(serve, number=1, repeat=21)))


def report_classes(found: pd.DataFrame, figure_path: Path | None) -> list[bool]:
    plain, shifted = (
        own.pivot_table("value", "dataset", ["method", "labels"])
        for own in (found[found.scenario != SHIFT], found[found.scenario == SHIFT])
    )
    base, curve = plain[RIVAL, 0], plain.mean().unstack(0)
    table = pd.concat({"ERM": base, RIVAL: plain[RIVAL, 10], OURS: plain[OURS, 10]}, axis=1)
    table = table.join(shifted.xs(10, axis=1, level="labels").add_suffix(", shifted"))
    print(markdown(pd.concat([table, table.mean().to_frame("**Mean**").T]).rename_axis("Dataset")))
    print(markdown(curve.T.rename_axis("Labels")))
    if figure_path:
        figure = Figure(figsize=(4.5, 3), layout="constrained")
        axes = curve[[OURS, RIVAL]].plot(ax=figure.subplots(), marker="o", xticks=curve.index)
        axes.set(xlabel="Labelled rows among 100", ylabel="Mean accuracy (%)")
        axes.legend(frameon=False)
        figure.savefig(figure_path, dpi=130)
    at_least = {
        "The mean with 10 labels": (curve[OURS][10], 84.5),
        "Over fine-tuning": (curve[OURS][10] - curve[RIVAL][10], 3),
        "The same, under label shift": ((shifted[OURS] - shifted[RIVAL])[10].mean(), -0.5),
        "Over the base, on its worst dataset": ((plain[OURS, 10] - base).min(), -1.5),
        "The least rise of the curve": (curve[OURS].diff().min(), 0),
    }
    return [verdict(f"{k} (at least {t})", f"{x:.2f}", x >= t) for k, (x, t) in at_least.items()]


def report_regression(found: pd.DataFrame) -> list[bool]:
    rmse = found.pivot_table("value", "dataset", ["method", "labels"], "sum") ** 0.5
    for name in (OURS, RIVAL):
        print(markdown(rmse[name].rename_axis(name), 4))
    worst = rmse[OURS].div(rmse[OURS, 0], axis=0).max().max()
    share = rmse[OURS, 5]["simulated"] / rmse[RIVAL, 5]["simulated"]
    return [
        verdict("The highest RMSE over its base's (at most 1.02)", f"{worst:.3f}", worst <= 1.02),
        verdict("Simulated, over the mean residual's (at most 1)", f"{share:.3f}", share <= 1),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="default: every file")
    parser.add_argument("--figure", type=Path)
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", icrm.IcrmWarning)
    paths = [args.folder / f"{n}.npz" for n in args.names] or sorted(args.folder.glob("*.npz"))
    files, met = {path.stem: dict(np.load(path)) for path in paths}, []
    if classes := {name: file for name, file in files.items() if "label" in file}:
        found = pd.concat(scores(file).assign(dataset=name) for name, file in classes.items())
        met += report_classes(found, args.figure)
        slowest = max(map(milliseconds, classes.values()))
        met.append(
            verdict("Observing and answering, ms (under 50)", f"{slowest:.0f}", slowest < 50)
        )
    if targets := {name: file for name, file in files.items() if "target" in file}:
        targets["simulated"] = simulated()
        found = pd.concat(scores(file).assign(dataset=name) for name, file in targets.items())
        met += report_regression(found)
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
