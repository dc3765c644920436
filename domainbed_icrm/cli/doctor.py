"""`doctor`: is everything in place?"""

import argparse
import os
import sys
from importlib.util import find_spec
from typing import get_args

from domainbed_icrm import registry
from domainbed_icrm.errors import UserError
from domainbed_icrm.files import cache_root
from domainbed_icrm.version import __version__

EXTRAS = {
    "ray": "ray",
    "slurm": "submitit",
    "tensorboard": "tensorboard",
    "coco": "pycocotools",
    "corruptions": "imagecorruptions",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    import torch

    from domainbed_icrm.run.devices import choose_device, has_fast_bf16

    fault, host, device = _hook_fault(), registry.host(), choose_device()
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    plugins = {name.partition(":")[0] for name, _ in registry.plugins().list_name_plugin()}
    clashes = _clashes()
    lines = {
        "version": f"{__version__} on Python {sys.version.split()[0]} ({sys.executable})",
        "hook": f"inactive: {fault}" if fault else "active",
        "host": f"{host.root} at {host.commit}" if host else f"none. {registry.NO_HOST}",
        "plugins": ", ".join(sorted(plugins)),
        "names": " ".join(clashes) or "no clash",
        "device": f"{device}{model}, torch {torch.__version__}, {torch.get_num_threads()} threads, "
        f"{'with' if has_fast_bf16(device) else 'without'} fast bf16",
        "extras": ", ".join(e for e, module in EXTRAS.items() if find_spec(module)) or "none",
        "cache": str(cache_root()),
    }
    for label, text in lines.items():
        print(f"{label + ':':9}{text}")
    return int(bool(fault or clashes))


def _hook_fault() -> str | None:
    boot = sys.modules.get("_domainbed_icrm_boot")
    if boot and boot.is_active():
        return None
    if os.environ.get("DOMAINBED_ICRM") == "0":
        return "DOMAINBED_ICRM=0 turns it off."
    if sys.flags.no_site:
        return "python -S skips .pth files."
    return (
        "domainbed_icrm.pth was not read, as after `pip install --target`. Install into the "
        "environment itself, or use the domainbed-icrm command, which needs no hook."
    )


def _clashes() -> list[str]:
    messages = []
    for kind in get_args(registry.Kind):
        for _, entry in registry.owned_entries(kind):
            for name in (entry.name, *entry.aliases):
                try:
                    registry.plugin_entry(kind, name)
                except UserError as error:
                    messages.append(str(error))
    return list(dict.fromkeys(messages))
