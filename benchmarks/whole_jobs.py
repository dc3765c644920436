"""Whole jobs of an earlier commit and of today's code, side by side, on one GPU or on the CPU.

    python benchmarks/whole_jobs.py --data_dir DATA [--earlier COMMIT_OR_WHEEL]

DATA holds FEMNIST. A commit is built into a wheel, which needs git and hatchling. The targets for
a GPU are set against the default commit.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from timing import in_new_process, verdict

ROOT = Path(__file__).resolve().parents[1]
#: Of a default job.
N_STEPS, N_CHECKPOINTS = 5001, 51
ON_A_CPU = ("ICRM", "ICRM_Mix", "ARM_Plus", "ARM_CML", "ERM", "BN_Adapt", "VREx_MAP")

Measure = Callable[..., dict[str, float]]


def unpack(earlier: str, folder: Path) -> Path:
    """With its metadata, since the entry points of each version name its own modules."""
    wheel = Path(earlier)
    if wheel.suffix != ".whl":
        subprocess.run(["git", "clone", "--quiet", ROOT, folder / "source"], check=True)
        subprocess.run(["git", "checkout", "--quiet", earlier], cwd=folder / "source", check=True)
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder]
        subprocess.run(build, cwd=folder / "source", check=True, capture_output=True)
        wheel = next(folder.glob("*.whl"))
    zipfile.ZipFile(wheel).extractall(folder / "earlier")
    return folder / "earlier"


def write_photos(root: Path) -> Path:
    """JPEGs of the size of PACS's, and about as hard to decode."""
    rng = np.random.default_rng(0)
    for number in range(1000):
        path = root / f"domain{number % 4}" / f"class{number % 7}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        patches = Image.fromarray(rng.integers(256, size=(40, 40, 3), dtype=np.uint8))
        patches.resize((227, 227), Image.Resampling.BICUBIC).save(path)
    return root


def whole(parts: dict[str, float]) -> float:
    return N_STEPS * parts["step"] + N_CHECKPOINTS * parts["checkpoint"]


def show(label: str, parts: dict[str, float]) -> dict[str, float]:
    print(
        f"{label:48}step {1e3 * parts['step']:.2f} ms, checkpoint {parts['checkpoint']:.2f} s",
        flush=True,
    )
    return parts


def _word(setting: tuple[str, Any]) -> str:
    return setting[0] if setting[1] is True else str(setting[1])


def on_a_gpu(earlier: Measure, today: Measure, data: Path, photos: Path) -> list[bool]:
    def job(side: Measure, **hparams: Any) -> dict[str, float]:
        label = " ".join(["earlier" if side is earlier else "today", *map(_word, hparams.items())])
        return show(label, side("job", data, "ICRM", json.dumps(hparams), 100))

    before, quick_before = job(earlier), job(earlier, preset="quick")
    job(today)
    fp32, quick = job(today, cuda_graph=True), job(today, cuda_graph=True, preset="quick")
    bf16 = job(today, cuda_graph=True, precision="bf16")
    compiled = job(today, cuda_graph=True, precision="bf16", compile=True)
    fastest = min(bf16, compiled, key=whole)
    flops = today("arithmetic", data)
    for name, parts in (("fp32", fp32), ("bf16", fastest)):
        share = flops["step"] / parts["step"] / flops[name]
        print(f"A step in {name} runs at {share:.1%} of {flops[name] / 1e12:.0f} TFLOP/s")
    slow, fast = (
        side("pictures", photos, '{"weights": "none"}', 8, 30) for side in (earlier, today)
    )
    print(f"224 px, earlier: {slow['step'] / slow['bare']:.2f} times the step without loading")
    at_least = {
        "The default job in fp32": (whole(before) / whole(fp32), 7),
        "With the fastest settings": (whole(before) / whole(fastest), 10),
        "The quick step": (quick_before["step"] / quick["step"], 8),
        "bf16 against fp32": (whole(fp32) / whole(bf16), 1),
    }
    at_most = {
        "Checkpoints' share of the job": (N_CHECKPOINTS * fp32["checkpoint"] / whole(fp32), 0.25),
        "224 px, against no loading": (fast["step"] / fast["bare"], 1.25),
    }
    met = [verdict(f"{k} (at least {t})", f"{x:.2f}", x >= t) for k, (x, t) in at_least.items()]
    return met + [
        verdict(f"{k} (at most {t})", f"{x:.2f}", x <= t) for k, (x, t) in at_most.items()
    ]


def on_a_cpu(earlier: Measure, today: Measure, data: Path, photos: Path) -> list[bool]:
    """Ratios only: a CPU has no targets."""
    for name in ON_A_CPU:
        then, now = (
            show(f"{label} {name}, quick", side("job", data, name, '{"preset": "quick"}', 100))
            for label, side in (("earlier", earlier), ("today", today))
        )
        print(" " * 48 + ", ".join(f"{part} {then[part] / now[part]:.2f}x" for part in then))
    for size in (32, 224):
        chosen = json.dumps({"backbone": "small_convnet", "image_size": size})
        then, now = (side("pictures", photos, chosen, 0, 5)["step"] for side in (earlier, today))
        figure = f"{1e3 * then:.0f} -> {1e3 * now:.0f} ms, {then / now:.2f}x"
        print(f"A step from warm files at {size} px: {figure}")
    return []


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True)
    parser.add_argument("--earlier", default="5b6597d", help="a commit, or a wheel")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        common = {"DOMAINBED_ICRM": "0", "DOMAINBED_ICRM_CACHE": str(folder / "cache")}

        def side(path: Path) -> Measure:
            env = os.environ | common | {"PYTHONPATH": str(path)}
            return lambda task, *rest: in_new_process(
                "side_job.py", task, args.device, *rest, env=env
            )

        sides = side(unpack(args.earlier, folder)), side(ROOT)
        compare = on_a_gpu if args.device == "cuda" else on_a_cpu
        return int(
            not all(compare(*sides, args.data_dir.resolve(), write_photos(folder / "photos")))
        )


if __name__ == "__main__":
    sys.exit(main())
