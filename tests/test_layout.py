"""The shape of the package: who may name a method, and what earlier programs may import."""

import ast
import pickle
import pkgutil
import re
from functools import cache

import pytest

import domainbed_icrm as icrm
from domainbed_icrm.catalogue import registry
from domainbed_icrm.moved import MOVED
from tests.builders import inputs, same, trained
from tests.helpers import ROOT, python
from tests.plugins import ALGORITHMS, registered

PACKAGE = ROOT / "domainbed_icrm"
CATALOGUES = {"algorithms.py", "host/domainbed/catalogue.py"}


@cache
def texts_in(path):
    """Bar docstrings."""
    tree = ast.parse(path.read_text())
    documenting = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (
        n for n in ast.walk(tree) if isinstance(n, ast.Constant) and id(n) not in documenting
    )
    return [node.value for node in constants if isinstance(node.value, str)]


@pytest.mark.parametrize("name", [*ALGORITHMS, *registered("wrapper")])
def test_only_its_own_file_and_the_catalogue_name_a_method(name):
    kind = next(k for k in ("adapter", "wrapper", "algorithm") if name in registered(k))
    own = registry.find(kind, name).target.partition(":")[0].split(".")[1:]
    word = re.compile(rf"(?<![A-Za-z0-9]){name}(?![A-Za-z0-9_])(?! paper|'s)")
    naming = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if any(word.search(text) for text in texts_in(path) if "DOMAINBED_ICRM" not in text)
    }
    assert "algorithms.py" in naming
    helpers = {f"{'/'.join(own)}_{part}.py" for part in ("implicit", "layers")}
    assert naming <= {*CATALOGUES, "/".join(own) + ".py", *helpers}


def test_the_first_releases_modules_give_todays_objects():
    for old, places in MOVED.items():
        module = pkgutil.resolve_name(f"domainbed_icrm.{old}:")
        for place in places[:1]:
            now = vars(pkgutil.resolve_name(f"domainbed_icrm.{place}:"))
            assert all(getattr(module, name) is now[name] for name in now if name[0] != "_")


@pytest.mark.slow
def test_a_program_for_the_first_release_runs(tmp_path):
    code = """
import torch
import domainbed_icrm as icrm
from domainbed_icrm import registry
from domainbed_icrm.data.base import EnvironmentDataset
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.hooks import AlgorithmEntry, DatasetEntry, Hparam, Rule, hookimpl
from domainbed_icrm.hparams import number
from domainbed_icrm.methods.base import Method, Minibatches, adam, evaluating
from domainbed_icrm.methods.tent import TENT
from domainbed_icrm.networks.backbone import Backbone, build_backbone
from domainbed_icrm.report.attention import draw_attention
from domainbed_icrm.run.training import JobArgs, Training

args = JobArgs(None, "GaussianShift", "ICRM", hparams='{"preset":"quick"}')
job = Training(args, torch.device("cpu"))
score = Evaluator(job.method).score(job.data.parts("test", "in")[0], [0, 25])
print(len(job.samplers["minibatches"].draw(0)[0].rows), score.predictions.shape)
print(TENT is icrm.get_algorithm_class("TENT"), callable(icrm.adapt))
"""
    assert python("-c", code, cwd=tmp_path).ok().out == "32 (2, 1000)\nTrue True\n"


@pytest.mark.parametrize("name", ["TENT", "ERM_MAP"])
def test_classes_that_are_made_on_first_use_can_be_pickled(name):
    model = trained(name, backbone="convnet")
    again = pickle.loads(pickle.dumps(model))
    assert type(again) is icrm.get_algorithm_class(name)
    assert same(again.predict(inputs(2)), model.predict(inputs(2)))
