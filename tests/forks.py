"""A small working fork of DomainBed, to be bent in the ways that real ones are."""

import importlib

from domainbed_icrm import registry

SCRIPT = """
import argparse
parser = argparse.ArgumentParser()
for flag in ("--algorithm", "--dataset", "--hparams", "--input_dir", {flags}):
    parser.add_argument(flag)
if __name__ == "__main__":
    parser.parse_args()
    from domainbed import algorithms, datasets
    print("the fork ran with", list(algorithms.ALGORITHMS), list(datasets.DATASETS))
"""
ALGORITHMS = """
import torch
from domainbed import networks

ALGORITHMS = ["ERM"]

def get_algorithm_class(name):
    return globals()[name]

class ERM(torch.nn.Module):
    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__()
        self.hparams = hparams
        self.featurizer = networks.Featurizer(input_shape, hparams)
        self.classifier = torch.nn.Linear(self.featurizer.n_outputs, num_classes)
        self.optimizer = torch.optim.Adam(self.parameters(), hparams["lr"])

    def update(self, minibatches, unlabeled=None):
        x, y = (torch.cat(parts) for parts in zip(*minibatches))
        loss = torch.nn.functional.cross_entropy(self.predict(x), y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item()}

    def predict(self, x):
        return self.classifier(self.featurizer(x))
"""
DATASETS = """
import torch
DATASETS = ["Debug2"]

class Debug2(list):
    ENVIRONMENTS = ["a", "b", "c"]
    input_shape, num_classes = (2,), 2

    def __init__(self, root, test_envs, hparams):
        for _ in self.ENVIRONMENTS:
            self.append(torch.utils.data.TensorDataset(torch.randn(20, 2), torch.arange(20) % 2))
"""
NETWORKS = """
import torch

def Featurizer(input_shape, hparams):
    layer = torch.nn.Linear(input_shape[0], {width})
    layer.n_outputs = layer.out_features
    return layer
"""
HPARAMS = """
def default_hparams(algorithm, dataset):
    return {{"lr": 0.5, "batch_size": 4, {more}}}

def random_hparams(algorithm, dataset, seed):
    return default_hparams(algorithm, dataset)
"""
PLAIN = {
    "__init__.py": "",
    "algorithms.py": ALGORITHMS,
    "datasets.py": DATASETS,
    "networks.py": NETWORKS.format(width=3),
    "hparams_registry.py": HPARAMS.format(more=""),
    "command_launchers.py": "REGISTRY = {'local': print}",
    "scripts/__init__.py": "",
    **{f"scripts/{n}.py": SCRIPT.format(flags="") for n in ("train", "sweep", "collect_results")},
}
#: Its `backbone` chooses a width, and shares one value's name with ours.
OWN_BACKBONE = {
    "networks.py": NETWORKS.format(width='{"resnet18": 5, "wide": 7}[hparams["backbone"]]'),
    "hparams_registry.py": HPARAMS.format(more='"backbone": "resnet18", "precision": 16'),
}
OTHER_CONTRACT = {
    "algorithms.py": None,
    "algorithms/__init__.py": "from .core import *",
    "algorithms/core.py": ALGORITHMS.replace("minibatches, unlabeled=None", "x, y, **kwargs"),
    "datasets.py": None,
    "datasets/__init__.py": "def get_dataset(test_envs, args, hparams): pass",
}
MOVED = {"algorithms.py": None, "datasets.py": None, "learning/algorithms.py": ALGORITHMS}


def write_fork(root, changes=None):
    """`changes` replaces files of the plain fork; None removes one."""
    for name, text in (PLAIN | (changes or {})).items():
        path = root / "domainbed" / name
        if text is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(text if isinstance(text, bytes) else text.encode())
    importlib.invalidate_caches()
    return root


def write_plugin(folder, name, code):
    """An installed package, for a Python that has `folder` on its path."""
    about = folder / f"{name}-1.0.dist-info"
    about.mkdir(parents=True)
    (about / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n")
    (about / "entry_points.txt").write_text(f"[{registry.hooks.GROUP}]\n{name} = {name}\n")
    (folder / f"{name}.py").write_text(f"from domainbed_icrm.hooks import *\n{code}\n")
