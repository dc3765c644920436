"""The shape of the package: who may name a method, and what programs may import."""

import ast
import pickle
import pkgutil
import re
from functools import cache

import pytest

import domainbed_icrm as icrm
from domainbed_icrm import registry
from tests.builders import inputs, same, trained
from tests.helpers import ROOT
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


#: The paths that the manual and the examples show, each with names that must be defined there.
DOCUMENTED = {
    "entries": "AlgorithmEntry DatasetEntry MetricEntry",
    "settings": "Settings Setting Hparam Rule",
    "hooks": "domainbed_algorithms domainbed_hparams",
    "eval_context": "Evaluator",
    "data.base": "EnvironmentDataset",
    "data.batch": "Batch",
    "data.feed": "Feed",
    "data.transforms": "Shift",
    "evaluation.scenario": "Scenario Scene",
    "methods.base": "Method",
    "methods.icrm": "ICRM",
    "networks.backbone": "build_backbone",
    "adapt.base": "Adapter",
    "adapt.tent": "TENT",
    "train.trainers": "Trainer GradientTrainer",
    "report.attention": "draw_attention",
}


@pytest.mark.parametrize("path", DOCUMENTED)
def test_a_documented_path_is_the_real_home_of_its_names(path):
    for name in DOCUMENTED[path].split():
        found = pkgutil.resolve_name(f"domainbed_icrm.{path}:{name}")
        assert found.__module__ == f"domainbed_icrm.{path}"


@pytest.mark.parametrize("name", ["TENT", "ERM_MAP"])
def test_classes_that_are_made_on_first_use_can_be_pickled(name):
    model = trained(name, backbone="convnet")
    again = pickle.loads(pickle.dumps(model))
    assert type(again) is icrm.get_algorithm_class(name)
    assert same(again.predict(inputs(2)), model.predict(inputs(2)))
