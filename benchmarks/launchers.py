"""24 tiny jobs under the host's own `local` launcher, and under `parallel`.

PYTHONPATH=PATH_TO_DOMAINBED python benchmarks/launchers.py
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from timing import verdict

SWEEP = [sys.executable, "-m", "domainbed.scripts.sweep", "launch", "--skip_confirmation"]
SWEEP += ["--algorithms", "ERM", "--datasets", "Debug28", "--data_dir", ".", "--single_test_envs"]
SWEEP += ["--n_hparams", "4", "--n_trials", "2", "--steps", "2", "--hparams", '{"batch_size": 4}']


def seconds(launcher: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        # Spares the host's jobs wilds' version check, which would add the network's delay.
        Path(folder, "outdated.py").write_text("raise ImportError")
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        command = [*SWEEP, "--output_dir", "out", "--command_launcher", launcher]
        started = time.perf_counter()
        subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True)
        elapsed = time.perf_counter() - started
        if (done := len(list(Path(folder).glob("out/*/done")))) != 24:
            sys.exit(f"Only {done} of 24 jobs finished under {launcher}.")
    return elapsed


if __name__ == "__main__":
    fast, slow = seconds("parallel"), seconds("local")
    figure = f"{slow:.0f} -> {fast:.0f} s, {slow / fast:.1f}x"
    sys.exit(not verdict("24 jobs, local -> parallel (target 4x)", figure, slow >= 4 * fast))
