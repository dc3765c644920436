"""In a fork, nothing changes until a plugin's name is used; and then the fork's names win."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import domainbed_icrm as icrm
from domainbed_icrm import registry
from domainbed_icrm.cli.routing import needs_plugin
from domainbed_icrm.host.domainbed.classes import host_module
from domainbed_icrm.registry import for_checkout, for_plugins
from tests import forks
from tests.forks import ALGORITHMS, DATASETS, HPARAMS, SCRIPT
from tests.helpers import cli, forget_host, python, records, sampled, tiny, train

OWN_TENT = {"algorithms.py": ALGORITHMS + "class TENT(ERM): pass"}
READS_CONTEXT = """
class Centred(ERM):
    def predict(self, x, context=None):
        logits = super().predict(x)
        if context is None:
            return logits
        right = x[:, 0] > context[:, 0].mean()
        return torch.stack([~right, right], 1).float()

class Heir(Centred):
    pass
"""
KINDS = {
    "plain": {},
    "other contract": forks.OTHER_CONTRACT,
    "moved": forks.MOVED,
    "own backbone": forks.OWN_BACKBONE,
    "own names": {
        **OWN_TENT,
        "datasets.py": DATASETS + "NICO = Debug2",
        "command_launchers.py": "REGISTRY = {'local': print}\nREGISTRY['slurm'] = print",
    },
    "cp1251": {"algorithms.py": f"# coding: cp1251\n# метод\n{ALGORITHMS}".encode("cp1251")},
    "other signatures": {
        "networks.py": forks.NETWORKS.format(width=3).replace("hparams)", "hparams, k=1)"),
        "hparams_registry.py": "def default_hparams(algorithm, dataset, k=1): return {'k': k}",
    },
}
#: One of the fork's own scripts, which shows what it sees.
SURVEY = """
import importlib
def load(name):
    try:
        return importlib.import_module("domainbed." + name)
    except ImportError:
        return None
algorithms, datasets, registry = load("algorithms"), load("datasets"), load("hparams_registry")
for name in ("ERM", "Unheard"):
    values = registry.default_hparams(name, "Debug2")
    print(values, load("networks").Featurizer((2,), values))
if algorithms:
    star = {}
    exec("from domainbed.algorithms import *", star)
    print(list(algorithms.ALGORITHMS), [(n, v) for n, v in star.items() if isinstance(v, type)])
print(list(getattr(datasets, "DATASETS", [])), load("command_launchers").REGISTRY["local"])
"""


@pytest.mark.slow
@pytest.mark.parametrize("kind", sampled(KINDS, 2))
def test_a_forks_own_code_sees_the_same_with_the_plugin_on_and_off(fork, kind):
    root = fork(KINDS[kind])
    (root / "survey.py").write_text(SURVEY)
    on, off = (python("survey.py", cwd=root, env={"DOMAINBED_ICRM": s}).ok() for s in "10")
    assert on == off
    assert "Linear" in on.out


@pytest.mark.slow
@pytest.mark.parametrize("kind", sampled(KINDS, 2))
def test_our_train_works_in_any_fork(fork, kind, tmp_path):
    fork(KINDS[kind])
    for name in ("ICRM", "ERM"):
        train(tmp_path / name, name, lr=0.01).ok()
        assert icrm.load(tmp_path / name).algorithm.featurizer.n_outputs == 64


@pytest.mark.slow
def test_a_forks_own_script_can_still_ask_for_a_plugin(fork):
    root = fork()
    (root / "mine.py").write_text(
        "from domainbed import algorithms, hparams_registry\n"
        "assert 'ICRM' in algorithms.ALGORITHMS and list(algorithms.ALGORITHMS) == ['ERM']\n"
        "hparams = hparams_registry.default_hparams('ICRM', 'Debug2')\n"
        "print(algorithms.get_algorithm_class('ICRM').__name__, hparams['n_layer'])"
    )
    assert python("mine.py", cwd=root).ok().out == "ICRM 12\n"


@pytest.mark.parametrize(
    "changes",
    [
        OWN_TENT,
        {"algorithms.py": ALGORITHMS + "TENT = ERM"},
        {"algorithms.py": ALGORITHMS + "if torch:\n    class TENT(ERM): pass"},
        {"algorithms.py": ALGORITHMS + "from .more import *", "more.py": "class TENT: pass"},
        {"algorithms.py": ALGORITHMS + "from domainbed.m import T as TENT", "m.py": "class T: ..."},
        {"algorithms.py": ALGORITHMS + "ALGORITHMS += ['TE' 'NT']\nglobals()['TENT'] = ERM"},
        {"algorithms.py": None, "algorithms/__init__.py": OWN_TENT["algorithms.py"]},
    ],
)
def test_a_name_is_the_forks_however_it_defines_it(fork, changes):
    fork(changes)
    assert icrm.get_algorithm_class("TENT").__module__.startswith("domainbed.")
    assert icrm.get_algorithm_class("icrm:TENT").__module__ == "domainbed_icrm.adapt.episodic"
    assert (
        vars(host_module("algorithms"))["icrm:TENT"].__module__ == "domainbed_icrm.adapt.episodic"
    )
    assert "tent_steps" not in icrm.default_hparams("TENT", "FEMNIST")
    assert icrm.default_hparams("icrm:TENT", "FEMNIST")["tent_steps"] == 10
    assert not needs_plugin("train", ["--algorithm", "TENT"])


def test_a_name_that_the_fork_keeps_elsewhere_is_left_to_its_scripts(fork):
    fork({"adapt.py": "class TENT: pass"})
    assert not needs_plugin("train", ["--algorithm", "TENT"])
    assert "TENT" not in vars(host_module("algorithms"))
    assert host_module("hparams_registry").default_hparams("TENT", "Debug2")["lr"] == 0.5


@pytest.mark.slow
def test_namesakes_train_side_by_side_and_are_told_apart(fork, tmp_path):
    own = "class ICRM(ERM): pass\nclass VREx_MAP(ERM): pass"
    fork({"algorithms.py": ALGORITHMS + own, "datasets.py": DATASETS + "class NICO(Debug2): pass"})
    names = ["ICRM", "icrm:ICRM", "ICRM_MAP", "icrm:ICRM_MAP", "VREx_MAP", "icrm:VREx_MAP"]
    for number, name in enumerate(names):
        train(tmp_path / "out" / str(number), name, steps=1).ok()
    jobs = [records(tmp_path / "out" / str(number))[0] for number in range(len(names))]
    assert [job["icrm"]["uses_context"] for job in jobs] == [False, True, False, True, False, False]
    assert ["map_lr" in job["hparams"] for job in jobs] == [False, False, True, True, False, True]
    table = cli("collect", "--input_dir", tmp_path / "out", "--format", "csv").ok().out
    assert {line.split(",")[1] for line in table.splitlines()[1:]} == set(names)
    assert registry.algorithm("icrm:ARM+").name == "ARM_Plus"  # Nobody else has that name.
    assert "image_size" not in icrm.default_hparams("ERM", "NICO")
    assert icrm.default_hparams("ERM", "icrm:NICO")["image_size"] == 224
    assert "icrm:ICRM " in cli("list").ok().out
    assert "ours is icrm:NICO" in cli("doctor").ok().out


@pytest.mark.slow
def test_a_model_loads_as_what_it_was_trained_as(fork, tmp_path, monkeypatch):
    train(tmp_path / "ours").ok()
    with monkeypatch.context() as inside:
        inside.chdir(forks.write_fork(tmp_path / "f", {"algorithms.py": ALGORITHMS + "ICRM = ERM"}))
        inside.syspath_prepend(tmp_path / "f")
        assert icrm.load(tmp_path / "ours").method.uses_context
        train(tmp_path / "theirs").ok()
    forget_host()
    with pytest.raises(icrm.UserError, match="a fork's"):
        icrm.load(tmp_path / "theirs")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "chosen", "width"),
    sampled(
        [
            ("Debug2", {}, 5),
            ("Debug2", {"backbone": "wide"}, 7),
            ("Debug2", {"backbone": "mlp"}, 64),
            ("GaussianShift", {}, 64),
            ("GaussianShift", {"backbone": "resnet18"}, 5),
            ("GaussianShift", {"backbone": "wide", "icrm:backbone": "mlp"}, 64),
        ],
        2,
    ),
)
def test_a_forks_backbone_stays_its_own_for_every_method(fork, tmp_path, dataset, chosen, width):
    fork(forks.OWN_BACKBONE)
    for name in ("ERM", "ICRM", "ERM_MAP"):
        train(tmp_path / name, name, dataset, steps=1, lr=0.01, **chosen).ok()
        model = icrm.load(tmp_path / name).export()
        assert model.featurizer.n_outputs == width
        stored = records(tmp_path / name)[0]["hparams"]
        assert (stored["precision"], stored["icrm:precision"]) == (16, "fp32")
    assert icrm.load(tmp_path / "ERM").algorithm.hparams["precision"] == 16


def test_a_forks_hyperparameter_neither_routes_nor_reaches_our_methods(fork, tmp_path):
    soft = "def rate(hparams): return hparams.get('lr_schedule', 'cosine')"
    fork(forks.OWN_BACKBONE | {"extras.py": soft})
    for chosen in ({"backbone": "resnet18"}, {"precision": "bf16"}, {"lr_schedule": "one_cycle"}):
        assert not needs_plugin("train", ["--hparams", json.dumps(chosen)])
    for chosen in ({"backbone": "small_convnet"}, {"icrm:precision": "bf16"}):
        assert needs_plugin("train", ["--hparams", json.dumps(chosen)])
    assert "Ours is icrm:precision" in train(tmp_path, "ERM", precision="16-mixed").ok().err
    given = icrm.load(tmp_path).algorithm.hparams
    assert given["precision"] == "16-mixed"
    assert "lr_schedule" not in given
    values = host_module("hparams_registry").default_hparams("ICRM", "GaussianShift")
    assert values["backbone"] == "resnet18"
    assert vars(host_module("algorithms"))["ICRM"]((2,), 2, 2, values).featurizer.n_outputs == 64


@given(st.dictionaries(st.sampled_from("abc"), st.integers()), st.sets(st.sampled_from("abc")))
def test_the_two_views_of_hyperparameters_lose_nothing(theirs, contested):
    view = theirs | {f"icrm:{name}": name for name in contested}
    ours = for_plugins(view)
    assert all(ours[name] == name for name in contested)
    assert for_plugins(ours) == ours
    assert for_checkout(ours) == for_checkout(view) == view


@pytest.mark.slow
def test_a_forks_method_is_scored_with_context_on_request(fork, tmp_path):
    root = fork({"algorithms.py": ALGORITHMS + READS_CONTEXT})
    train(tmp_path / "job", "Heir", context_sizes=[0, 100]).ok()
    accuracies = records(tmp_path / "job")[-1]["icrm"]["context_acc"].values()
    assert min(informed for _, informed in accuracies) > 0.9 > max(a for a, _ in accuracies)

    command = ("-m", "domainbed.scripts.train", "--algorithm", "Heir", "--dataset", "Debug2")
    plain = python(*command, cwd=root).ok()
    assert "the fork ran" in plain.out
    offered = plain.err.split("'")[1]
    python(*command, "--hparams", offered, "--steps", 1, cwd=root).ok()
    assert records(root / "train_output")[0]["icrm"]["uses_context"]


@pytest.mark.slow
def test_older_contracts_and_namesakes_of_repaired_methods_run(fork, tmp_path):
    older = ALGORITHMS.replace(", unlabeled=None", "") + "class ARM(ERM): pass\nTRM = ARM"
    fork({"algorithms.py": older})
    for name in ("ERM", "ARM", "TRM", "ERM_MAP"):
        train(tmp_path / name, name, lr=0.01).ok()
        assert not records(tmp_path / name)[0]["icrm"]["uses_context"]


def test_a_forks_flag_never_routes_and_is_explained_when_something_else_does(fork):
    root = fork({"scripts/train.py": SCRIPT.format(flags='"--val_envs", "--device", "--wandb"')})
    for argv in ("--device 0", "--val_envs 2", "--w x"):
        assert not needs_plugin("train", argv.split())
    assert needs_plugin("train", ["--workers", "2"])
    for flag in ("--val_envs", "--val", "--device"):
        shown = python("-m", "domainbed.scripts.train", "--algorithm", "ICRM", flag, 2, cwd=root)
        shown.refused(f"{flag} is a flag of this checkout's", "--algorithm ICRM", "Leave it out")
    cli("train", "--val_envs", 2).refused("--val_envs is a flag of this checkout's")
    assert "--val_envs, --wandb, which a plugin's job refuses" in cli("doctor").ok().out


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "cause"),
    [(forks.OTHER_CONTRACT, "update takes (self, x, y"), (forks.MOVED, "no such module")],
)
def test_a_fork_that_is_not_recognised_is_named_as_such(fork, tmp_path, changes, cause):
    root = fork(changes | {"scripts/train.py": None})
    report = cli("doctor").ok().out
    assert all(text in report for text in (str(root), cause, "hparams_registry: recognised"))
    assert "scripts.train: not found" in report
    assert "This ERM is a plugin's" in train(tmp_path / "job", "ERM").ok().err
    command = ("-m", "domainbed.scripts.train", "--algorithm")
    assert "No module named" in python(*command, "ERM", cwd=root).err
    job = ("--dataset", "GaussianShift", "--hparams", tiny(), "--steps", 1)
    assert "The checkout has no" in python(*command, "ICRM", *job, cwd=root).ok().err


def test_a_syntax_error_is_not_papered_over_with_a_stand_in(fork, tmp_path):
    fork({"algorithms.py": "class ERM(", "hparams_registry.py": HPARAMS.format(more="")})
    train(tmp_path / "job", "ERM").refused("algorithms.py does not parse")
