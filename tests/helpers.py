"""Ways to run the commands, and settings that keep a job tiny."""

import contextlib
import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from domainbed_icrm import notices
from domainbed_icrm.cli.main import main
from tests import fork_server

ROOT = Path(__file__).resolve().parents[1]
TINY = {"preset": "quick", "n_layer": 1, "n_embd": 16, "context_sizes": [0, 4], "batch_size": 8}


@dataclass
class Result:
    code: int
    out: str
    err: str

    def ok(self):
        assert self.code == 0, f"exit {self.code}\n{self.out}\n{self.err}"
        return self

    def refused(self, *words):
        assert self.code != 0, self.out
        assert "Traceback" not in self.err, self.err
        for word in words:
            assert word in self.err, self.err
        return self


def _case(values, is_quick):
    values = values if isinstance(values, tuple) else (values,)
    return pytest.param(*values, marks=() if is_quick else pytest.mark.release)


def sampled(cases, every):
    """All the cases, of which `make test` runs the first and then one in `every`."""
    return [_case(case, number % every == 0) for number, case in enumerate(cases)]


def pairwise(first, second):
    """All the pairs, of which `make test` runs just enough to meet every value of each list."""
    first, second = list(first), list(second)
    quick = {(n % len(first), n % len(second)) for n in range(max(len(first), len(second)))}
    return [
        _case((a, b), (i, j) in quick) for i, a in enumerate(first) for j, b in enumerate(second)
    ]


def tiny(**changes):
    return json.dumps(TINY | changes)


def cli(*args):
    """`domainbed-icrm ...` in this process, which spares the start-up."""
    out, err = io.StringIO(), io.StringIO()
    notices.forget()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as stop:
            code = stop.code
    return Result(code, out.getvalue(), err.getvalue())


def python(*args, cwd, env=None, stdin="", executable=sys.executable, timeout=600):
    """A new process, which has torch and the other heavy libraries imported already.

    A test of what is imported, or of a variable that a library reads then, needs `cold_python`.
    """
    if executable != sys.executable or sys.platform != "linux":
        return cold_python(
            *args, cwd=cwd, env=env, stdin=stdin, executable=executable, timeout=timeout
        )
    done = fork_server.run(list(map(str, args)), cwd, _environment(executable, env), stdin, timeout)
    return Result(done.returncode, done.stdout, done.stderr)


def cold_python(*args, cwd, env=None, stdin="", executable=sys.executable, timeout=600):
    """A new interpreter."""
    done = subprocess.run(
        [executable, *map(str, args)],
        cwd=cwd,
        env=_environment(executable, env),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    return Result(done.returncode, done.stdout, done.stderr)


def _environment(executable, changes):
    """The host's jobs call a bare `python`, so ours leads the PATH."""
    path = f"{Path(executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {**os.environ, "PATH": path, **(changes or {})}


def train(folder, algorithm="ICRM", dataset="GaussianShift", *flags, steps=3, **hparams):
    """One tiny job in this process."""
    return cli(
        "train",
        *("--algorithm", algorithm, "--dataset", dataset, "--output_dir", folder),
        *("--steps", steps, "--hparams", tiny(**hparams), *flags),
    )


def sweep_flags(folder, steps=3):
    """ERM and ICRM on GaussianShift, once each. Flags that follow these replace them."""
    plan = ["--datasets", "GaussianShift", "--algorithms", "ERM", "ICRM", "--hparams", tiny()]
    plan += ["--n_hparams", 1, "--n_trials", 1, "--steps", steps, "--threads_per_job", 1]
    return [*plan, "--output_dir", folder, "--skip_confirmation"]


def sweep(folder, *flags, command="launch"):
    return cli("sweep", command, *sweep_flags(folder), *flags)


def records(folder, name="results.jsonl"):
    return [json.loads(line) for line in (Path(folder) / name).read_text().splitlines()]


def forget_host():
    for name in [name for name in sys.modules if name.partition(".")[0] == "domainbed"]:
        del sys.modules[name]


def outcome(folder):
    """A job's records, without timings, memory and paths."""
    found = records(folder)
    return [
        record | {"step_time": None, "mem_gb": None, "args": record["args"] | {"output_dir": None}}
        for record in found
    ]
