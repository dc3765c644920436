"""Keeps the modules of version 0.1 importable under their names there."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_ROOT = "domainbed_icrm."
#: (the package then, the package now) -> the modules that kept their name
_REHOUSED = {
    ("", "catalogue"): "backbones hparams launchers presets registry",
    ("", "jobs"): "sweep_plan",
    ("data", "sources"): "cifar10c coco_backgrounds colored_mnist_shift corruptions femnist "
    "gaussian_shift generated imagenet_r mnist ood_bench "
    "rare_group_rotated_mnist rotated rotated_digits tiny_imagenet_c",
    ("data.prepare", "sources.prepare"): "archives clean coco corrupt download leaf recipe "
    "staging unpack",
    ("host", "host.domainbed"): "checkout classes patches plugin repairs",
    ("host", "startup"): "finder routing",
    ("report", "report.read"): "reading runs",
    ("report", "report.select"): "grouping results scores selection setups",
    ("report", "report.tables"): "cells formats gains notes rerun",
    ("report", "report.figures"): "drawing plots probe",
    ("run", "train"): "checkpoints devices distributed feature_cache job_args job_data loop "
    "process recording schedule tensorboard_log trained_model training",
    ("run", "jobs"): "job rescoring sweep sweep_status",
    ("run.launchers", "jobs.launchers"): "local on_ray on_slurm options parallel preload remote",
}
#: Each old module, with the modules that now have its contents.
MOVED = {
    f"{then}.{name}".lstrip("."): [f"{now}.{name}"]
    for (then, now), names in _REHOUSED.items()
    for name in names.split()
} | {
    "hparams": ["catalogue.hparams", "settings"],
    "presets": ["catalogue.presets", "settings"],
    "data.image_domains": ["data.images.domains"],
    "data.manifest": ["data.images.manifest"],
    "job_folder": ["jobs.folder"],
    "cli.host_flags": ["host.domainbed.flags"],
    **{f"host.wilds_{n}": [f"host.wilds.{n}"] for n in ("compat", "datasets", "patch", "view")},
    # The algorithms of these names, which is what they held.
    "methods.tent": ["adapt.trained"],
    "methods.bn_adapt": ["adapt.trained"],
    "run.trained_model": ["train.trained_model", "jobs.models"],
    "networks.adapters": ["methods.map_layers"],
    "run": [],
    "run.launchers": [],
    "data.prepare": [],
}


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        known = name.startswith(_ROOT) and name.removeprefix(_ROOT) in MOVED
        return ModuleSpec(name, self, is_package=True) if known else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's own will do."""

    def exec_module(self, module: ModuleType) -> None:
        def look_up(name: str) -> Any:
            for place in MOVED[module.__name__.removeprefix(_ROOT)]:
                if hasattr(now := importlib.import_module(_ROOT + place), name):
                    return getattr(now, name)
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")

        vars(module)["__getattr__"] = look_up


def install() -> None:
    sys.meta_path.append(_Finder())
