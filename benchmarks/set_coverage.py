"""How often sets and intervals hold the truth at new domains, beside MAPIE's.

    python benchmarks/set_coverage.py FOLDER [NAME ...]

For each fold of a dataset with at least 8 domains, ICRM_Gaussian is calibrated by `compare` on the
other folds. MAPIE gets ERM, calibrated on a quarter of those folds' rows. The level is 0.9.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from context_suite import markdown
from few_labels import OURS, folds
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor
from timing import verdict

import domainbed_icrm as icrm

N_LABELS, FEWEST_DOMAINS = 10, 8


def by_mapie(x: np.ndarray, y: np.ndarray, domain: np.ndarray, new: np.ndarray) -> np.ndarray:
    held, regresses = np.random.default_rng(0).random(len(y)) < 0.25, y.dtype.kind == "f"
    base = (icrm.ContextRegressor if regresses else icrm.ContextClassifier)("ERM")
    base.fit(x[~held], y[~held], domain[~held])
    if regresses:
        mapie = SplitConformalRegressor(base, 0.9).conformalize(x[held], y[held])
        return mapie.predict_interval(new)[1][..., 0]
    return (
        SplitConformalClassifier(base, 0.9)
        .conformalize(x[held], y[held])
        .predict_set(new)[1][..., 0]
    )


def judged(answers: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    if y.dtype.kind == "f":
        return {
            "covers": (answers[:, 0] <= y) & (y <= answers[:, 1]),
            "size": np.diff(answers)[:, 0],
        }
    return {"covers": answers[np.arange(len(y)), y], "size": answers.sum(1)}


def one_dataset(file: dict[str, np.ndarray]) -> pd.DataFrame:
    """A line for each test row and way to answer. The labels are a domain's first, or random."""
    x, tables = file["x"].astype(np.float32), []
    y = file["target"].astype(float) if "target" in file else file["label"]
    codes = y if "target" in file else np.unique(y, return_inverse=True)[1]
    places = pd.Series(file.get("order", np.random.default_rng(0).random(len(y))))
    labels = np.where(places.groupby(file["domain"]).rank("first") <= N_LABELS, y, None)
    for data, tested in folds(file):
        model = icrm.compare(data, ["Constant"], jobs=1, progress=False).fit(OURS, progress=False)
        predict = model.predict_interval if "target" in file else model.predict_set
        keys = {key: file[key][tested] for key in ("domain", "order") if key in file}
        answers = {
            "No labels": predict(x[tested], **keys),
            f"{N_LABELS} labels": predict(x[tested], **keys, labels=labels[tested]),
            "MAPIE": by_mapie(x[~tested], y[~tested], file["domain"][~tested], x[tested]),
        }
        for way, found in answers.items():
            tables.append(pd.DataFrame(judged(found, codes[tested]) | keys | {"way": way}))
    return pd.concat(tables)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="default: every file")
    args = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", icrm.IcrmWarning)
    met = []
    for path in [args.folder / f"{n}.npz" for n in args.names] or sorted(args.folder.glob("*.npz")):
        file = dict(np.load(path))
        if len(np.unique(file["domain"])) < FEWEST_DOMAINS:
            continue
        by_domain = one_dataset(file).groupby(["way", "domain"])[["covers", "size"]].mean()
        covers, size = (by_domain[name].groupby("way") for name in ("covers", "size"))
        table = pd.DataFrame({"Mean": 100 * covers.mean(), "Worst": 100 * covers.min()})
        print(markdown(table.assign(Size=size.mean()).rename_axis(path.stem), 3), flush=True)
        for way, mean in table.Mean.drop("MAPIE").items():
            met.append(verdict(f"{path.stem}, {way} (85 to 96)", f"{mean:.1f}", 85 <= mean <= 96))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
