"""This package beside the ICRM authors' code and DomainBed's own script, on one GPU or the CPU.

    python benchmarks/against_peers.py --authors CHECKOUT --domainbed CHECKOUT --data_dir DATA

DATA holds FEMNIST and PACS. Each side runs in processes of its own, in turn. Needs Linux.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import in_new_process, verdict

#: Of a default job.
N_STEPS, N_CHECKPOINTS = 5001, 51
#: The least ratios to the authors' code. A CPU's come from one EPYC; other processors give less.
TARGETS = {"cpu": {"step": 4.1, "evaluation": 16.8}, "cuda": {"step": 1, "evaluation": 20}}
#: DomainBed's default ResNet-50 would take a CPU half a minute a step.
PACS = {"cpu": (12, {"resnet18": True, "batch_size": 8}), "cuda": (200, {})}


def timed(*command: object, env: dict[str, str] | None = None) -> dict[str, float]:
    """A side's figures, with the times from the start of Python."""
    started = time.time()
    with tempfile.TemporaryDirectory() as folder:
        found = in_new_process(*command, folder, env=env)
    return found | {"start": found["clock"] - started, "whole": time.time() - started}


def compared(label: str, theirs: float, ours: float, target: float = 1, unit: str = "s") -> bool:
    figure = f"{theirs:.4g} -> {ours:.4g} {unit}, {theirs / ours:.2f}x"
    return verdict(f"{label} (at least {target}x)", figure, theirs >= target * ours)


def icrm(authors: Path, data: Path, device: str) -> tuple[list[bool], float]:
    """Also gives the device's peak, in operations a second."""
    with tempfile.TemporaryDirectory() as folder:
        in_new_process("side_ours.py", "prepare", data, folder)
        theirs = in_new_process("side_authors.py", "time", authors, device, folder)
        ours = in_new_process("side_ours.py", "time", data, device, folder)
    slow = timed("side_authors.py", "start", authors, data)
    fast = timed("side_ours.py", "start", data)
    peak, difference = ours["peak"], ours["logit_difference"]
    print(f"A matrix product in fp32 runs at {peak / 1e9:,.0f} GFLOP/s")
    met = [verdict("Largest difference in logits", f"{difference:.1e}", difference < 1e-3)]
    for work, target in TARGETS[device].items():
        times = (1e3 * side[work] for side in (theirs, ours["release"]))
        met.append(compared(f"ICRM's {work}", *times, target, "ms an image"))
        rate = ours["release"][f"{work} flops"] / ours["release"][work]
        print(f"  at {rate / peak:.0%} of the peak")
    met.append(compared("Start to first step", slow["start"], fast["start"]))
    met.append(compared("Memory by then", slow["megabytes"], fast["megabytes"], unit="MB"))

    def projected(start: float, each: dict[str, float]) -> float:
        steps = N_STEPS * ours["images"] * each["step"]
        return start + steps + N_CHECKPOINTS * ours["queries"] * each["evaluation"]

    # Their whole job would take an hour on a GPU, and days on a CPU.
    default = ours["paper"]
    whole = projected(slow["start"], theirs), projected(fast["start"], default)
    met.append(compared("A default job, projected", *whole))
    work = projected(0, {name: default[f"{name} flops"] for name in TARGETS[device]})
    print(f"  at {work / whole[1] / peak:.0%} of the peak")
    if device == "cuda":
        job = [sys.executable, "-m", "domainbed_icrm", "train", "--algorithm", "ICRM"]
        with tempfile.TemporaryDirectory() as folder:
            started, places = time.time(), ["--data_dir", data, "--output_dir", folder]
            subprocess.run([*job, "--dataset", "FEMNIST", *places], check=True, capture_output=True)
        seconds = time.time() - started
        met.append(verdict("Our default job, run (under 60 s)", f"{seconds:.0f} s", seconds < 60))
    return met, peak


def erm(domainbed: Path, data: Path, device: str, peak: float) -> list[bool]:
    steps, hparams = PACS[device]
    job = (data, device, steps, json.dumps(hparams | {"resnet50_augmix": False}))
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTHONPATH": str(domainbed), "DOMAINBED_ICRM_CACHE": cache}
        theirs = timed("side_erm.py", "theirs", *job, env=env | {"DOMAINBED_ICRM": "0"})
        ours = timed("side_erm.py", "ours", *job, env=env)
    met = [compared("ERM's step on PACS", theirs["step"], ours["step"])]
    print(f"  at {ours['flops'] / ours['step'] / peak:.0%} of the peak")
    return [*met, compared(f"Its job of {steps} steps", theirs["whole"], ours["whole"])]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--authors", "--domainbed", "--data_dir"):
        parser.add_argument(name, type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--device", choices=list(TARGETS), default="cuda")
    args = parser.parse_args()
    if args.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    met, peak = icrm(args.authors, args.data_dir, args.device)
    return int(not all(met + erm(args.domainbed, args.data_dir, args.device, peak)))


if __name__ == "__main__":
    sys.exit(main())
