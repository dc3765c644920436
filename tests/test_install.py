"""The package as users install it, and a third party's plugin beside it."""

import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.helpers import ROOT, python, records, tiny


def environment(folder, *sources):
    """A new environment that borrows this one's libraries, but not its copy of this package."""
    venv.create(folder, symlinks=True)
    interpreter = folder / "bin" / "python"
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for library in Path(sysconfig.get_path("purelib")).iterdir():
        if "domainbed" not in library.name and library.name != "__pycache__":
            (site / library.name).symlink_to(library)
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--quiet"]
    python("-m", "pip", "install", *offline, *sources, cwd=folder, executable=interpreter).ok()
    return interpreter


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    python("-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT).ok()
    return next(folder.glob("*.whl"))


@pytest.mark.slow
def test_a_third_partys_plugin_is_swept_from_a_wheel_without_a_host(wheel, tmp_path):
    interpreter = environment(tmp_path / "env", wheel, ROOT / "examples" / "label_smoothing")

    def script(name, *flags):
        module = f"domainbed.scripts.{name}"
        return python("-m", module, *flags, cwd=tmp_path, executable=interpreter).ok().out

    flags = ["--algorithms", "SmoothERM", "SmoothERM_MAP", "--datasets", "Blobs", "--n_trials", 1]
    flags += ["--n_hparams_from", 1, "--n_hparams", 2, "--single_test_envs", "--output_dir", "out"]
    script("sweep", "launch", *flags, "--command_launcher", "parallel", "--skip_confirmation")
    finals = [records(done.parent)[-1] for done in tmp_path.glob("out/*/done")]
    assert len(finals) == 6
    assert all(r["env0_in_acc"] > 0.9 and r["hparams"]["smoothing"] != 0.1 for r in finals)
    assert all(
        name in script("collect_results", "--input_dir", "out") for name in ("SmoothERM", "wild")
    )


@pytest.mark.release
def test_the_other_examples_add_a_variant_a_scenario_and_a_metric(wheel, tmp_path):
    examples = [ROOT / "examples" / name for name in ("smooth_icrm", "one_class")]
    interpreter = environment(tmp_path / "env", wheel, *examples)

    def command(*words):
        return python("-m", "domainbed_icrm", *words, cwd=tmp_path, executable=interpreter).ok().out

    job = ["--algorithm", "SmoothICRM", "--dataset", "GaussianShift", "--hparams", tiny()]
    command("train", *job, "--steps", 1, "--output_dir", "out")
    command("evaluate", "--input_dir", "out", "--scenario", "one_class")
    table = command("collect", "--input_dir", "out", "--metrics", "brier", "--format", "csv")
    assert "SmoothICRM (one_class:rank=0),validation,,avg_brier,4,0." in table


@pytest.mark.release
def test_the_main_job_from_a_git_url_beside_the_host(checkout, tmp_path):
    if subprocess.run(["git", "-C", ROOT, "rev-parse"], capture_output=True).returncode:
        pytest.skip("this copy of the project is not a git clone")
    interpreter = environment(tmp_path / "env", f"git+{ROOT.as_uri()}")
    options = {"cwd": tmp_path, "executable": interpreter, "env": {"PYTHONPATH": str(checkout)}}
    where = python("-c", "import domainbed_icrm; print(domainbed_icrm.__file__)", **options).out
    assert where.startswith(str(tmp_path))
    job = ["--algorithm", "ICRM", "--dataset", "GaussianShift", "--steps", 1, "--hparams", tiny()]
    python("-m", "domainbed.scripts.train", *job, **options).ok()
    assert records(tmp_path / "train_output")[0]["icrm"]["host"]
