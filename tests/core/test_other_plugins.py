"""Other packages' plugins: their names, and their failures."""

import pytest

from tests.forks import write_fork, write_plugin
from tests.helpers import python, sampled

ENTRIES = "@hookimpl\ndef domainbed_algorithms(): return [{}]"
TRAIN = ("-m", "domainbed.scripts.train", "--algorithm")


def entries(*names, target="collections:Counter"):
    return ENTRIES.format(", ".join(f"AlgorithmEntry({name!r}, {target!r})" for name in names))


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    sampled(
        [
            "import no_such_module",
            "raise SystemExit('no licence')",
            ENTRIES.format("1 / 0"),
            ENTRIES.format("'Mine'"),
            "@hookimpl\ndef domainbed_algorithms(no_such_argument): pass",
        ],
        2,
    ),
)
def test_a_broken_plugin_costs_one_warning_and_its_own_entries(tmp_path, code):
    write_fork(tmp_path, {"algorithms.py": "ALGORITHMS = ['ERM']", "datasets.py": "DATASETS = []"})
    write_plugin(tmp_path, "faulty", code)
    write_plugin(tmp_path, "sound", entries("Sound"))
    ran = python(*TRAIN, "ERM", cwd=tmp_path).ok()
    listed = python("-m", "domainbed_icrm", "list", cwd=tmp_path).ok()
    assert "the fork ran" in ran.out
    assert all(name in listed.out for name in ("Sound", "ICRM"))
    assert listed.err.count("\n") == 1
    assert listed.err.startswith("warning: The plugin faulty failed to load")
    assert ran.err in ("", listed.err)  # It may have had no need to ask the plugin.


@pytest.mark.slow
def test_the_checkout_wins_then_another_package_and_a_clash_waits_to_be_used(tmp_path):
    write_fork(tmp_path)
    write_plugin(tmp_path, "first", entries("ICRM", "ERM", "Twin"))
    write_plugin(tmp_path, "second", entries("Twin"))
    write_plugin(tmp_path, "third", entries("Crashing", target="crashing:Method"))
    (tmp_path / "crashing.py").write_text("raise RuntimeError('no GPU')")
    code = """
import domainbed_icrm as icrm
from domainbed import algorithms
for name in ("ERM", "ICRM", "icrm:ICRM"):
    assert icrm.get_algorithm_class(name) is algorithms.get_algorithm_class(name)
    hparams = icrm.default_hparams(name, "FEMNIST")
    print(icrm.get_algorithm_class(name).__module__, "n_layer" in hparams)
"""
    assert python("-c", code, cwd=tmp_path).ok().out.splitlines() == [
        "domainbed.algorithms False",
        "collections False",
        "domainbed_icrm.methods.icrm True",
    ]
    python(*TRAIN, "Twin", cwd=tmp_path).refused("both first and second")
    assert "both first and second" in python("-m", "domainbed_icrm", "doctor", cwd=tmp_path).out
