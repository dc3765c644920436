"""The values that a change of design must reproduce.

`python -m tests.pinned.measure` adds those that values.json lacks, such as a new method's. It
never replaces one: a value that is meant to change is deleted by hand.
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import domainbed_icrm as icrm
from domainbed_icrm import registry
from tests.builders import all_logits, inputs, plan_blocks, split_of
from tests.data.layouts import leaf_file
from tests.helpers import cli, records, train
from tests.plugins import STEPLESS
from tests.report.sweeps import tidy

VALUES = Path(__file__).with_name("values.json")
OWN = [e.name for owner, e in registry.owned_entries("algorithm") if owner == "domainbed-icrm"]
OWN = [name for name in OWN if name not in STEPLESS]
METHODS = [*OWN, "VREx_MAP", "ICRM_Mix_MAP"]
PRESETS = ("paper", "release", "quick")
#: The networks are the presets' own; only the amount of work is cut.
SMALL = {"batch_size": 6, "envs_per_step": 2, "context_sizes": [0, 2, 5], "tent_steps": 2}
SMALL |= {"irm_penalty_anneal_iters": 1, "vrex_penalty_anneal_iters": 1}


def write_writers(folder):
    rng = np.random.RandomState(0)
    for role, sizes in {"train": (9, 12, 5), "val": (8,), "test": (9, 7)}.items():
        writers = {}
        for number, size in enumerate(sizes):
            y = rng.randint(3, size=size)
            writers[f"{role}{number}"] = (
                rng.randint(100, size=(size, 784)) + 70 * y[:, None],
                y.tolist(),
            )
        leaf_file(folder / "femnist-data" / role / "shard.json", writers)


def run(folder, name, preset, *flags, **chosen):
    if not (folder / "data").exists():
        write_writers(folder / "data")
    job = folder / "jobs" / "".join(map(str, (name, *flags)))
    text = json.dumps(SMALL | {"preset": preset} | chosen)
    where = ("--dataset", "FEMNIST", "--data_dir", folder / "data", "--output_dir", job)
    cli("train", "--algorithm", name, "--steps", 3, "--hparams", text, *where, *flags).ok()
    return job


def losses(name, preset, folder):
    """Of steps 0, 1 and 2."""
    job = run(folder, name, preset, "--checkpoint_freq", 1, context_sizes=[0], lr=1e-4)
    return [record["loss"] for record in records(job)]


def logits(name, preset, folder):
    """At each context size. Adam would magnify rounding, so only BatchNorm has learnt."""
    published = {"adapter_search": False, "lame_affinity": "rbf", "mirror": True}
    job = run(folder, name, preset, lr=0, map_lr=0, tent_lr=1e-3, context_sizes=[0], **published)
    model = icrm.load(job, "last")
    split = split_of(inputs(8, shape=model.input_shape).sigmoid())
    return all_logits(model.algorithm, split, [0, 2, 5])[:, [0, 7], 0].flatten().tolist()


def hyperparameters(preset, dataset, folder):
    """A draw of the search for each method, as far as it differs from ERM's."""
    usual = icrm.random_hparams("ERM", dataset, 1, preset=preset)
    drawn = {name: icrm.random_hparams(name, dataset, 1, preset=preset) for name in METHODS}
    own = {n: {k: v for k, v in h.items() if usual.get(k, "") != v} for n, h in drawn.items()}
    return own | {"ERM": usual}


def draws(sampling, kind, folder):
    splits = [split_of(torch.zeros(size, 1)) for size in (9, 3, 14)]
    for split in splits:
        split.env.ordered = kind == "ordered"
    feed = partial(registry.find("feed", sampling).load(), splits, 7, 4, 2, kind == "balanced")
    found = [draw for step, stream in ((0, 0), (5, 1)) for draw in feed(stream=stream).draw(step)]
    return [[draw.splits.tolist(), draw.rows.tolist(), int(draw.seeds[-1])] for draw in found]


def blocks(size, kind, folder):
    split, other = split_of(torch.zeros(size, 1)), split_of(torch.zeros(6, 1), name="other")
    split.env.ordered = kind == "ordered"
    planned = plan_blocks(split, [0, 3, 8], 2, other if kind == "other" else None)
    return [
        [len(b.queries), b.queries[:3].tolist(), b.context.tolist(), list(map(list, b.columns))]
        for b in planned
    ]


def accuracies(folder):
    """The CSV's means and standard errors, for methods that have learnt something."""
    for trial in (0, 1):
        for name in ("ERM", "ICRM", "ICRM_Supervised", "VREx_MAP"):
            seeds = ("--trial_seed", trial, "--seed", trial)
            train(folder / f"{name}{trial}", name, "GaussianShift", *seeds, steps=20).ok()
    cli("evaluate", "--input_dir", folder, "--algorithms", "ICRM", "--scenario", "other").ok()
    rows = [row for row in tidy(folder) if row["metric"] != "env"]
    return {
        f"{row['algorithm']} {row['metric']} {row['context']} {column}": float(row[column])
        for row in rows
        for column in ("mean", "stderr")
    }


def with_eval_form(record):
    """As release 0.3 spelt it, whose tables are pinned: the batch scenario was a hyperparameter."""
    how, form = record["icrm"].get("evaluation", {}), "protocol"
    if how.pop("scenario", None):
        form = how["overrides"]["eval_form"] = "batch"
        record["icrm"]["repeated_context"] = []  # Validation was scored in batches too.
    record["icrm"]["form"] = form
    if record["args"]["algorithm"] in ("ARM_CML", "BN_Adapt", "TENT"):
        record["hparams"]["eval_form"] = form
    return record


def tables(folder):
    """The text, with its labels and notes."""
    for trial in (0, 1):
        for name in ("ERM", "ICRM", "ARM_CML", "VREx_MAP"):
            seeds = ("--trial_seed", trial, "--seed", trial)
            run(folder, name, "quick", *seeds, lr=0, map_lr=0, train_holdout=True)
    jobs = ("--input_dir", folder / "jobs")
    cli("evaluate", *jobs, "--algorithms", "BN_Adapt", "ICRM", "--context_sizes", 0, 3).ok()
    cli("evaluate", *jobs, "--algorithms", "ICRM", "--scenario", "other").ok()
    cli("evaluate", *jobs, "--algorithms", "TENT", "ARM_CML", "--scenario", "batch").ok()
    for path in (folder / "jobs").glob("*/*.jsonl"):
        found = map(with_eval_form, map(json.loads, path.read_text().splitlines()))
        path.write_text("".join(json.dumps(record) + "\n" for record in found))
    return (
        cli(
            "collect",
            *jobs,
        )
        .ok()
        .out.splitlines()
    )


CASES = {
    " ".join([measure.__name__, *map(str, arguments)]): partial(measure, *arguments)
    for measure, cases in {
        losses: [(name, preset) for name in METHODS for preset in PRESETS],
        logits: [(name, preset) for name in METHODS for preset in PRESETS],
        hyperparameters: [
            (preset, dataset)
            for preset in PRESETS
            for dataset in ("FEMNIST", "ColoredMNISTShift", "CIFAR10C")
        ],
        draws: [
            (sampling, kind)
            for sampling in ("per-env", "distinct", "pooled")
            for kind in ("plain", "ordered", "balanced")
        ],
        blocks: [(1, "plain"), (7, "plain"), (600, "plain"), (30, "other"), (5, "ordered")],
        accuracies: [()],
        tables: [()],
    }.items()
    for arguments in cases
}


def main():
    values = json.loads(VALUES.read_text()) if VALUES.exists() else {}
    for name in CASES.keys() - values.keys():
        with tempfile.TemporaryDirectory() as folder:
            values[name] = CASES[name](Path(folder))
    lines = (f"{json.dumps(name)}: {json.dumps(values[name])}" for name in sorted(values))
    VALUES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
