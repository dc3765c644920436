"""This package against the ICRM authors' released code: same data, weights and threads.

    python benchmarks/against_release.py --release PATH_TO_THEIR_CHECKOUT --data_dir DATA

DATA holds FEMNIST. Each side runs in processes of its own, in turn. Needs Linux.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

from timing import in_new_process, verdict

TARGETS = {"fp32": (6, 1.25), "bf16": (10, 2.2)}
START_REPEATS = 3


def start_up(script: str, *args: object) -> tuple[float, float]:
    """Seconds from starting Python to entering the first update, and peak megabytes by then."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.time()
        result = in_new_process(script, *args, folder)
    return result["clock"] - started, result["megabytes"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, required=True)
    parser.add_argument("--data_dir", type=Path, required=True)
    args = parser.parse_args()
    release, data_dir = args.release.resolve(), args.data_dir.resolve()

    with tempfile.TemporaryDirectory() as folder:
        in_new_process("side_ours.py", "prepare", data_dir, folder)
        theirs = in_new_process("side_release.py", "time", release, data_dir, folder)
        ours = in_new_process("side_ours.py", "time", data_dir, folder)
    print(f"{ours['threads']} threads; matrix-multiply peak {ours['peak_gflops']:.0f} GFLOP/s")
    difference = ours["logit_difference"]
    met = [verdict("Largest difference in logits", f"{difference:.1e}", difference < 1e-3)]
    for precision, (for_evaluation, for_training) in TARGETS.items():
        if precision not in ours:
            print(f"{precision}: this CPU has no instructions for it")
            continue
        for work, target in (("evaluation", for_evaluation), ("training", for_training)):
            slow, fast = theirs[work], ours[precision][work]
            figure = f"{1e3 * slow:.2f} -> {1e3 * fast:.2f} ms an image, {slow / fast:.1f}x"
            met.append(
                verdict(f"{work}, {precision} (target {target}x)", figure, slow >= target * fast)
            )
    done, nominal = (
        ours[key] / ours["fp32"]["training"] / ours["peak_gflops"]
        for key in ("gflop", "direct_gflop")
    )
    print(f"Training runs at {done:.0%} of the peak; direct convolution would need {nominal:.0%}")
    for job, share in ours["loading"].items():
        met.append(verdict(f"loading's share, {job} (under 5%)", f"{share:.1%}", share < 0.05))

    rounds = [
        (
            *start_up("side_release.py", "start", release, data_dir),
            *start_up("start_ours.py", data_dir),
        )
        for _ in range(START_REPEATS)
    ]
    slow, large, fast, small = map(statistics.median, zip(*rounds, strict=True))
    figure = f"{slow:.1f} -> {fast:.1f} s, {slow / fast:.1f}x"
    met.append(verdict("start to first step (target 3x)", figure, slow >= 3 * fast))
    figure = f"{large:.0f} -> {small:.0f} MB, {small / large:.2f} of it"
    met.append(verdict("memory by then (target half)", figure, small <= large / 2))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
