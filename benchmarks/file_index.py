"""Time to the first training step and peak memory, as an image folder grows tenfold.

    python benchmarks/file_index.py [--files 20000 200000] [--manifest]

Each figure is a new process that runs `train` (ERM, quick preset, ImageDomains) and stops after its
first step, so it includes Python's start and the imports. "cold" builds the file index and "warm"
finds it. It fails if a cost grows faster than the file count, or a warm start takes 10 s. Needs a
Unix.
"""

import argparse
import io
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DOMAINS, CLASSES = 10, 50
WARM_LIMIT_SECONDS = 10


def write_images(folder: Path, count: int) -> None:
    from PIL import Image

    from domainbed_icrm.data.folders import SETTLING_NS

    picture = io.BytesIO()
    Image.radial_gradient("L").resize((32, 32)).save(picture, "JPEG")
    rows = ["path,label,domain"]
    for number in range(count):
        domain, label = f"site{number % DOMAINS}", f"class{number // DOMAINS % CLASSES}"
        path = folder / domain / label / f"{number}.jpg"
        if number < DOMAINS * CLASSES:
            path.parent.mkdir(parents=True)
        path.write_bytes(picture.getvalue() + number.to_bytes(4, "big"))  # No two are copies.
        rows.append(f"{domain}/{label}/{path.name},{label},{domain}")
    (folder / "manifest.csv").write_text("\n".join(rows))
    time.sleep(SETTLING_NS / 1e9)  # An index of folders that have only just changed is not kept.


def train_one_step(data: str, output: str) -> None:
    from domainbed_icrm.cli.main import main as command
    from domainbed_icrm.train.training import Training

    step = Training.step

    def step_and_stop(training: Training, number: int) -> None:
        step(training, number)
        unit = 2**20 if sys.platform == "darwin" else 2**10
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
        print(json.dumps({"at": time.time(), "mib": peak}), flush=True)
        os._exit(0)

    Training.step = step_and_stop
    flags = ["--dataset", "ImageDomains", "--algorithm", "ERM", "--hparams", '{"preset": "quick"}']
    sys.exit(command(["train", *flags, "--workers=0", "--data_dir", data, "--output_dir", output]))


def measure(data: Path, scratch: Path, name: str) -> tuple[float, float]:
    """Seconds and MiB."""
    started = time.time()
    done = subprocess.run(
        [sys.executable, __file__, "--child", str(data), str(scratch / name)],
        env=os.environ | {"DOMAINBED_ICRM_CACHE": str(scratch / "cache")},
        stdout=subprocess.PIPE,
        check=True,
    )
    report = json.loads(done.stdout.splitlines()[-1])
    return report["at"] - started, report["mib"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs=2, default=[20_000, 200_000])
    parser.add_argument("--manifest", action="store_true", help="read a CSV instead of folders")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        train_one_step(*args.child)

    costs = {}
    print(f"{'files':>9}  index  seconds  peak MiB")
    for count in args.files:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch, "images")
            write_images(folder, count)
            data = folder / "manifest.csv" if args.manifest else folder
            for index in ("cold", "warm"):
                seconds, mib = costs[count, index] = measure(data, Path(scratch), index)
                print(f"{count:9,}  {index:5}  {seconds:7.1f}  {mib:8.0f}", flush=True)
    few, many = args.files
    passed = costs[many, "warm"][0] < WARM_LIMIT_SECONDS
    for index in ("cold", "warm"):
        slower, larger = (b / a for a, b in zip(costs[few, index], costs[many, index], strict=True))
        print(f"{index}: {many / few:g}x the files, {slower:.2f}x the time, {larger:.2f}x memory")
        passed &= max(slower, larger) <= many / few
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
