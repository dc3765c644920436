"""The start-up hook and routing, against a tiny stand-in for DomainBed and against none."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domainbed_icrm.cli.main import flags_of
from domainbed_icrm.cli.routing import needs_plugin
from domainbed_icrm.host.domainbed.flags import HOST_FLAGS, expand_abbreviations
from tests.helpers import cold_python, python, records, tiny

SCRIPT = """
import sys
from domainbed import algorithms
if __name__ == "__main__":
    print("the host ran with", algorithms.ALGORITHMS, "torch" in sys.modules)
"""
STAND_IN = {
    "__init__.py": "",
    "algorithms.py": "ALGORITHMS = ['Plain']\nclass Plain: pass\n",
    "datasets.py": "DATASETS = ['Toy']\nclass Toy: ENVIRONMENTS = ['a', 'b', 'c']\n",
    "command_launchers.py": "REGISTRY = {'local': print}\n",
    "hparams_registry.py": "def default_hparams(algorithm, dataset): return {'lr': 0.5}\n"
    "def _declared(_hparam): _hparam('lr')\n",
    "scripts/__init__.py": "",
    **{f"scripts/{name}.py": SCRIPT for name in ("train", "sweep", "collect_results")},
}


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    for name, text in STAND_IN.items():
        path = tmp_path / "domainbed" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "argv", "routed"),
    [
        ("train", "--algorithm Plain --dataset Toy", False),
        ("train", "--algorithm Typo --no_such_flag", False),
        ("train", '--hparams {"lr":1}', False),
        ("train", '--hparams {"nobodys":1}', False),
        ("train", "--hparams {broken", False),
        ("train", "--output_dir ICRM", False),
        ("train", "--algorithm ICRM", True),
        ("train", "--alg=ERM+", True),
        ("train", "--algorithm Plain_MAP", True),
        ("train", "--dataset FEMNIST", True),
        ("train", '--hparams {"preset":"quick"}', True),
        ("train", "--device cpu", True),
        ("sweep", "launch --algorithms Plain --command_launcher local", False),
        ("sweep", "launch --algorithms Plain ICRM", True),
        ("sweep", "launch --command parallel", True),
        ("sweep", "launch --dry_run", True),
        ("sweep", "status --output_dir out", True),
        ("sweep", "--output_dir out status", True),
        ("sweep", "launch --output_dir status", False),
        ("collect", "--input_dir . --latex", False),
        ("collect", "--input_dir . --format csv", True),
    ],
)
def test_a_script_is_routed_only_if_it_needs_a_plugin(stand_in, command, argv, routed):
    assert needs_plugin(command, argv.split()) == routed


def test_collect_is_routed_by_the_folders_records(stand_in):
    (stand_in / "job").mkdir()
    for record, routed in (({"step": 0}, False), ({"step": 0, "icrm": {"format": 1}}, True)):
        (stand_in / "job" / "results.jsonl").write_text(json.dumps(record) + "\n")
        assert needs_plugin("collect", ["--input_dir", "."]) == routed


@given(st.sampled_from(sorted(HOST_FLAGS)), st.data())
def test_the_hosts_abbreviations_still_mean_the_hosts_flags(command, data):
    flags = HOST_FLAGS[command].split()
    assert set(flags) - {"help"} <= flags_of(command)
    flag = data.draw(st.sampled_from(flags))
    prefix = flag[: data.draw(st.integers(1, len(flag)))]
    unique = sum(other.startswith(prefix) for other in flags) == 1
    expected = f"--{flag if unique else prefix}=--x"
    assert expand_abbreviations(command, [f"--{prefix}=--x", "-1"]) == [expected, "-1"]


@pytest.mark.parametrize("script", ["train", "sweep", "collect_results"])
def test_an_unrouted_script_sees_no_plugin(stand_in, script):
    shown = cold_python("-m", f"domainbed.scripts.{script}", cwd=stand_in).ok()
    assert (shown.out, shown.err) == ("the host ran with ['Plain'] False\n", "")


@pytest.mark.slow
def test_the_bare_sweep_plans_asks_and_can_be_turned_off(stand_in):
    command = ("-m", "domainbed.scripts.sweep", "launch", "--algorithms", "ICRM")
    shown = python(*command, cwd=stand_in, stdin="n\n").ok().out
    assert all(text in shown for text in ("RotatedDigits", "quick", "launch 3 jobs", "Nevermind"))
    assert not (stand_in / "sweep_output").exists()
    assert "the host ran" in python(*command, cwd=stand_in, env={"DOMAINBED_ICRM": "0"}).ok().out


@pytest.mark.slow
def test_imports_show_the_plugins_beside_the_hosts_own(stand_in):
    code = """
from domainbed import algorithms, command_launchers, datasets, hparams_registry
assert algorithms.ALGORITHMS[:2] == ["Plain", "ICRM"] and "FEMNIST" in datasets.DATASETS
assert vars(algorithms)["ERM+"].__name__ == "ERM_Plus" and vars(algorithms)["Plain_MAP"]
assert isinstance(vars(datasets)["FEMNIST"], type)
assert command_launchers.REGISTRY["local"] is print and "slurm" in command_launchers.REGISTRY
assert hparams_registry.default_hparams("Plain", "Toy") == {"lr": 0.5}
assert hparams_registry.default_hparams("ICRM", "FEMNIST")["n_layer"] == 12
"""
    python("-c", code, cwd=stand_in).ok()


def test_the_checkouts_name_wins_and_ours_has_a_prefix(stand_in):
    (stand_in / "domainbed" / "algorithms.py").write_text("ALGORITHMS = []\nclass ICRM: pass\n")
    train = ("-m", "domainbed.scripts.train", "--algorithm")
    assert "the host ran" in python(*train, "ICRM", cwd=stand_in).ok().out
    assert needs_plugin("train", ["--algorithm", "icrm:ICRM"])


def test_a_script_started_by_its_path_says_that_it_is_not_routed(stand_in):
    script, env = "domainbed/scripts/train.py", {"PYTHONPATH": "."}
    python(script, "--algorithm", "ICRM", cwd=stand_in, env=env).refused("python -m domainbed")


@pytest.mark.slow
def test_without_a_host_the_scripts_run_but_there_is_no_fake_package(tmp_path):
    flags = ("--algorithm", "ICRM", "--dataset", "GaussianShift", "--hparams", tiny(), "--steps", 1)
    shown = python("-m", "domainbed.scripts.train", *flags, cwd=tmp_path).ok()
    assert shown.err == "No DomainBed is importable; running `domainbed-icrm train`.\n"
    assert records(tmp_path / "train_output")[0]["icrm"]["host"] is None
    assert "ModuleNotFoundError" in python("-c", "import domainbed", cwd=tmp_path).err
    assert "ModuleNotFoundError" in python("-m", "domainbed.scripts.download", cwd=tmp_path).err


def test_start_up_imports_only_the_boot_module_and_installs_one_finder(tmp_path):
    code = """
import sys, _domainbed_icrm_boot as boot
assert not {"pluggy", "domainbed_icrm"} & set(sys.modules)
boot.install()
print(sum(isinstance(finder, boot.Finder) for finder in sys.meta_path))
"""
    assert cold_python("-c", code, cwd=tmp_path).ok().out == "1\n"
    assert cold_python("-c", code, cwd=tmp_path, env={"DOMAINBED_ICRM": "0"}).ok().out == "0\n"
    assert "_domainbed_icrm_boot" in sys.modules
