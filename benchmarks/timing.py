"""What the benchmarks share."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def median_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """After one call to warm up."""
    work()
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def now(device: str) -> float:
    """Once the device has done its work."""
    if device == "cuda":
        sys.modules["torch"].cuda.synchronize()
    return time.perf_counter()


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def report_first_step(*_: object) -> None:
    """Stands in for a step: prints the time and memory on reaching it, and ends the process."""
    print(json.dumps({"clock": time.time(), "megabytes": peak_megabytes()}), flush=True)
    os._exit(0)


def in_new_process(
    script: str, *args: object, env: Any = None, python: str = sys.executable
) -> dict[str, Any]:
    """Run a script of this folder; its last line of output is JSON."""
    command = [python, str(Path(__file__).with_name(script)), *map(str, args)]
    return json.loads(subprocess.check_output(command, text=True, env=env).splitlines()[-1])


def verdict(label: str, figure: str, met: bool) -> bool:
    print(f"{label:48}{figure}  [{'met' if met else 'MISSED'}]", flush=True)
    return met
