"""Each adapter against its reference implementation: the same model and batches, for 10 steps.

    python benchmarks/against_reference.py --reference CHECKOUT --t3a CHECKOUT

The checkouts are mariodoebler/test-time-adaptation (8b2ed63) and matsuolab/T3A (ff8cde5). The first
needs yacs and iopath; its model zoos and data loaders are left out. Both sides run in float64, so
that Adam cannot magnify rounding, and share one fixed augmentation in place of the random ones.
"""

import argparse
import copy
import importlib
import sys
import types
from collections import OrderedDict
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from timing import verdict
from torch import Tensor, nn

import domainbed_icrm as icrm

STEPS, BATCH, CLASSES, LIMIT = 10, 200, 10, 1e-6
#: For each: its class there, and the settings here that are not the defaults.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "TENT": ("Tent", {"tent_steps": 1, "tent_lr": 1e-3, "tent_optimizer": "adam"}),
    "LAME": ("LAME", {"lame_affinity": "rbf"}),
    "EATA": ("EATA", {}),
    "SAR": ("SAR", {}),
    "CoTTA": ("CoTTA", {"cotta_restore": 0}),
    "ROID": ("ROID", {}),
    "T3A": ("T3A", {"t3a_supports": 20}),
}


def examples(count: int, noise: float) -> tuple[Tensor, Tensor]:
    patterns = torch.rand(CLASSES, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    y = torch.randint(CLASSES, (count,))
    return patterns[y] + noise * torch.randn(count, 3, 8, 8), y


def trained_model() -> nn.Module:
    """It has each kind of normalisation, and is sure of some rows only."""
    layers = [
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 8, 3),
        nn.GroupNorm(2, 8),
    ]
    layers += [nn.ReLU(), nn.Flatten(), nn.Linear(128, 16), nn.LayerNorm(16), nn.ReLU()]
    model = nn.Sequential(OrderedDict(encoder=nn.Sequential(*layers), fc=nn.Linear(16, CLASSES)))
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(60):
        x, y = examples(64, 0.5)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    return model.eval()


def fixed_view(x: Tensor) -> Tensor:
    return 0.9 * x + 0.1 * x.flip(3)


def reference(root: Path, name: str, model: nn.Module, source: Tensor) -> Any:
    kind, folder = CASES[name][0], root / "classification"
    sys.path.insert(0, str(folder))
    methods = types.ModuleType("methods")  # Its own would import every method's libraries.
    methods.__path__ = [str(folder / "methods")]
    zoo = types.SimpleNamespace(
        ResNetDomainNet126=type(None), split_up_model=lambda m, *_: (m.encoder, m.fc)
    )
    loading = types.SimpleNamespace(
        get_source_loader=lambda **_: (None, [(x,) for x in source.split(BATCH)])
    )
    stand_ins: Any = {"methods": methods, "models.model": zoo, "datasets.data_loading": loading}
    sys.modules.update(stand_ins)
    cfg = importlib.import_module("conf").cfg.clone()
    cfg.merge_from_file(folder / "cfgs" / "cifar10_c" / f"{name.lower()}.yaml")
    cfg.COTTA.RST, model.model_preprocess = 0.0, None
    theirs = getattr(importlib.import_module(f"methods.{name.lower()}"), kind)(cfg, model, CLASSES)
    theirs.transform = theirs.tta_transform = fixed_view
    return theirs


def reference_t3a(root: Path, model: Any) -> Any:
    base = types.SimpleNamespace(
        Algorithm=type("Algorithm", (nn.Module,), {"__init__": _keep_hparams})
    )
    package = types.ModuleType("domainbed")
    package.__path__ = [str(root / "domainbed")]
    with mock.patch.dict(sys.modules, {"domainbed": package, "domainbed.algorithms": base}):
        kind = importlib.import_module("domainbed.adapt_algorithms").T3A
    parts = types.SimpleNamespace(featurizer=model.encoder, classifier=model.fc)
    theirs = kind((3, 8, 8), CLASSES, 1, {"filter_K": 20, "cached_loader": False}, parts)

    def step(x: Tensor) -> Tensor:
        with mock.patch.object(Tensor, "float", Tensor.double):
            theirs.labels = theirs.labels.double()
            return theirs.predict(x, adapt=True)

    return step


def _keep_hparams(self: Any, *args: Any) -> None:
    nn.Module.__init__(self)
    self.hparams = args[-1]


def distance(first: nn.Module, second: nn.Module) -> float:
    pairs = zip(first.parameters(), second.parameters(), strict=True)
    return max(float((a - b).detach().abs().max()) for a, b in pairs)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, required=True)
    parser.add_argument("--t3a", type=Path, required=True)
    args = parser.parse_args()
    sys.dont_write_bytecode = True
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    model, source = trained_model(), examples(2000, 0.5)[0]
    batches = [0.7 * examples(BATCH, 0.9)[0] + 0.2 for _ in range(STEPS)]
    met = []
    for name, (_, settings) in CASES.items():
        ours, its_model = icrm.adapt(model, name, **settings), copy.deepcopy(model)
        ours.session.source = lambda count, size: iter(source.split(size))
        vars(ours.adapter)["view"] = fixed_view
        theirs = (
            reference_t3a(args.t3a, its_model)
            if name == "T3A"
            else reference(args.reference, name, its_model, source)
        )
        outputs = weights = 0.0
        for x in batches:
            found = (
                ours.step(x).exp() if name == "LAME" else ours.step(x)
            )  # Theirs are probabilities.
            outputs = max(outputs, float((found - theirs(x.clone()).detach()).abs().max()))
            weights = max(weights, distance(ours.adapter.network, its_model))
        moved = distance(model, its_model)
        figure = (
            f"outputs {outputs:.0e}, weights {weights:.0e}; they moved {moved:.0e}; {ours.outcomes}"
        )
        met.append(verdict(f"{name}: largest differences", figure, max(outputs, weights) < LIMIT))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
