"""Runs our `train` up to its first step, for against_release.py. It imports nothing ahead of it."""

import sys
from typing import Any

from timing import report_first_step

from domainbed_icrm.cli.main import main
from domainbed_icrm.entries import Entry


def load_and_intercept(entry: Entry, load: Any = Entry.load) -> Any:
    target = load(entry)
    if entry.name == "ICRM":
        target.loss = report_first_step
    return target


if __name__ == "__main__":
    Entry.load = load_and_intercept
    job = ["--algorithm", "ICRM", "--dataset", "FEMNIST", "--hparams", '{"preset": "release"}']
    main(["train", *job, "--data_dir", sys.argv[1], "--output_dir", sys.argv[2]])
