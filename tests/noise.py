"""Tables whose labels are coin flips, so that 50% is the honest accuracy."""

import numpy as np
import pandas as pd

import domainbed_icrm as icrm
from tests.helpers import train

#: Three standard deviations of an accuracy on 200 coin flips.
CHANCE = (39, 61)


def noise(rows=200, columns=4, seed=0):
    """The domains A to D, each with so many rows."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(4 * rows, columns))).add_prefix("f")
    return frame.assign(label=rng.integers(2, size=4 * rows), domain=np.repeat(list("ABCD"), rows))


def of_frame(frame, **options):
    roles = {} if "split" in frame and "split" not in options else {"test": "D"}
    return icrm.Domains.from_frame(frame, "label", "domain", **roles | options)


def of_csv(frame, folder, **options):
    frame.to_csv(folder / "t.csv", index=False)
    roles = {} if "split" in frame and "split_column" not in options else {"test": "D"}
    return icrm.Domains.from_name("TableDomains", folder / "t.csv", **roles | options)


def train_on_csv(frame, folder, *flags, job="job", **hparams):
    frame.to_csv(folder / "t.csv", index=False)
    return train(
        folder / job, "ERM", "TableDomains", "--data_dir", folder / "t.csv", *flags, **hparams
    )


def fit(data, algorithm="ERM", steps=100, **more):
    return icrm.fit(algorithm, data, preset="quick", steps=steps, context_sizes=[0], **more)


def accuracy(model, data, **more):
    return icrm.evaluate(model, data, [0], metrics="accuracy", **more).value.mean()


def is_chance(value):
    return CHANCE[0] < value < CHANCE[1]
