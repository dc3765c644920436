"""Job folders with chosen accuracies, in the layout that training writes."""

import csv
import io
import json

from domainbed_icrm.core import records
from domainbed_icrm.jobs.folder import JobFolder
from tests.helpers import cli

ROLES = ["train", "train", "val", "test", "test"]
NAMES = ["a", "b", "v", "s", "t"]


def arguments(algorithm="ICRM", dataset="Toy", trial=0, draw=0, chosen=None, **changes):
    return {
        "algorithm": algorithm,
        "dataset": dataset,
        "trial_seed": trial,
        "hparams_seed": draw,
        "seed": 0,
        "hparams": json.dumps(chosen) if chosen else None,
        "test_envs": [3, 4],
        "steps": None,
        "checkpoint_freq": None,
        "data_dir": None,
        "output_dir": "out",
        "task": "domain_generalization",
        "holdout_fraction": 0.2,
        "uda_holdout_fraction": 0,
        "skip_model_save": False,
        "save_model_every_checkpoint": False,
    } | changes


def details(**changes):
    return {
        "format": records.FORMAT,
        "version": "0",
        "host": None,
        "preset": "quick",
        "backbone": "mlp",
        "precision": "fp32",
        "fingerprint": "abc",
        "variant": None,
        "fixed_split": True,
        "environments": NAMES,
        "roles": ROLES,
        "n_steps": 1,
        "context_sizes": [0, 10],
        "repeated_context": [],
        "uses_context": True,
        "uses_labels": False,
        "form": "protocol",
        "official": {},
    } | changes


def record(args=None, step=0, val=0.5, test=((0.1, 0.2), (0.3, 0.4)), iid=0.9, **changes):
    """A fixed split's record. `test` is [test environment][context size]."""
    found = details(**changes)
    roles = found["roles"]
    tests = [i for i, role in enumerate(roles) if role == "test"]
    found["context_acc"] = {str(i): list(row) for i, row in zip(tests, test, strict=True)}
    line = {"args": (args or arguments()) | {"test_envs": tests}, "step": step, "loss": 0.5}
    for i, role in enumerate(roles):
        if role != "train":
            accuracy = val if role == "val" else found["context_acc"][str(i)][-1]
            line |= {f"env{i}_in_acc": accuracy, f"env{i}_out_acc": accuracy}
        elif iid is not None:
            line[f"env{i}_out_acc"] = iid
    return line | {"hparams": {"lr": 10.0 ** -(1 + line["args"]["hparams_seed"])}, "icrm": found}


def evaluation(args=None, rule="validation", trained_as="ICRM", context_from="same", **more):
    how = {"trained_as": trained_as, "selection": rule, "context_from": context_from}
    return record(args, evaluation=how | {"overrides": more.pop("overrides", {})}, **more)


def host_record(args, ins, outs, step=0):
    line = {"args": args, "step": step, "hparams": {"lr": 0.1}, "loss": 0.5}
    line |= {f"env{i}_in_acc": accuracy for i, accuracy in enumerate(ins)}
    return line | {f"env{i}_out_acc": accuracy for i, accuracy in enumerate(outs)}


def routed(line, **changes):
    """The host's record as this package would write it for a method that ignores context."""
    tests = line["args"]["test_envs"]
    count = sum(key.endswith("_in_acc") for key in line)
    found = details(
        fixed_split=False,
        uses_context=False,
        environments=[f"e{i}" for i in range(count)],
        roles=["test" if i in tests else "train" for i in range(count)],
        context_acc={str(i): [line[f"env{i}_in_acc"]] * 2 for i in tests},
    )
    return line | {"icrm": found | changes}


def write_job(sweep, *lines, evaluations=(), done=True):
    sweep.mkdir(exist_ok=True)
    job = JobFolder(sweep / f"job{len(list(sweep.iterdir())):03}")
    job.path.mkdir()
    if lines:
        job.results.write_text("".join(map(records.to_line, lines)))
    if evaluations:
        job.evaluations.write_text("".join(map(records.to_line, evaluations)))
    if done:
        job.done.touch()
    return job


def collect(folder, *flags):
    return cli("collect", "--input_dir", folder, *flags)


def text(folder, *flags):
    """The text tables, with each run of spaces and line breaks as one space."""
    return " ".join(collect(folder, *flags).ok().out.split())


def tidy(folder, *flags, **where):
    rows = csv.DictReader(io.StringIO(collect(folder, "--format", "csv", *flags).ok().out))
    return [row for row in rows if all(row[key] == str(value) for key, value in where.items())]


def means(folder, *flags, by="algorithm", **where):
    rows = tidy(folder, *flags, **where)
    assert len({row[by] for row in rows}) == len(rows), rows
    return {row[by]: round(float(row["mean"]), 6) for row in rows}
