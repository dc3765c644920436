"""`doctor`: is everything in place?"""

import argparse
import os
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from domainbed_icrm import __version__, registry
from domainbed_icrm.errors import UserError
from domainbed_icrm.host.domainbed import checkout
from domainbed_icrm.host.domainbed.checkout import SEAMS
from domainbed_icrm.host.domainbed.flags import SCRIPT_OF, fork_flags
from domainbed_icrm.host.wilds.patch import unrecognised
from domainbed_icrm.registry.hparams import plugin_specs
from domainbed_icrm.runtime.files import cache_root

WILDS_SCRIPTS = ("examples/run_expt.py", "run_expt.py")
EXTRAS = {
    "clip": "open_clip",
    "ray": "ray",
    "slurm": "submitit",
    "tensorboard": "tensorboard",
    "wandb": "wandb",
    "parquet": "pyarrow",
    "coco": "pycocotools",
    "corruptions": "imagecorruptions",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    import torch

    from domainbed_icrm.runtime.devices import choose_device, has_fast_bf16

    fault, device, clashes = _hook_fault(), choose_device(), _clashes()
    model = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    stalled = _device_fault(str(device))
    plugins = {name.partition(":")[0] for name, _ in registry.plugins().list_name_plugin()}
    failed = [f"{owner} failed to load: {cause}" for owner, cause in registry.broken.items()]
    lines = {
        "version": [f"{__version__} on Python {sys.version.split()[0]} ({sys.executable})"],
        "hook": [f"inactive: {fault}" if fault else "active"],
        "host": list(_host()),
        "wilds": [_wilds()],
        "plugins": [", ".join(sorted(plugins)), *failed],
        "names": [*clashes, *_given_way()] or ["no clash"],
        "device": [
            f"{device}{model}, torch {torch.__version__}, {torch.get_num_threads()} threads, "
            f"{'with' if has_fast_bf16(device) else 'without'} fast bf16",
            f"it cannot compute: {stalled}" if stalled else "a small training step ran on it",
        ],
        "extras": [", ".join(e for e, module in EXTRAS.items() if find_spec(module)) or "none"],
        "cache": [str(cache_root())],
    }
    for label, texts in lines.items():
        print(f"{label + ':':9}" + f"\n{'':9}".join(texts))
    return int(bool(fault or clashes or failed or stalled))


def _device_fault(device: str) -> str | None:
    """torch also reports a card for which it has no kernels, or no working cuDNN."""
    import torch
    from torch.nn import functional as F

    try:
        x = torch.ones(1, 1, 3, 3, device=device)
        weight = torch.ones(2, 1, 2, 2, device=device, requires_grad=True)
        maps = F.conv2d(x, weight).flatten()
        (maps[None] @ maps[:, None]).sum().backward()
        found = weight.grad.unique().tolist() if weight.grad is not None else None
    except RuntimeError as error:
        return " ".join(str(error).split())[:300]
    return None if found == [32] else f"a gradient of 32 came out as {found}"


def _host() -> Iterator[str]:
    found = checkout.locate()
    if found is None:
        yield f"none. {registry.NO_HOST}"
        return
    yield f"{found.root} at {found.commit}"
    for seam in SEAMS:
        cause = found.why_missing(seam)
        yield f"{seam}: " + (f"not recognised: {cause}" if cause else "recognised")
    for command, script in SCRIPT_OF.items():
        if not found.source.path(f"domainbed.scripts.{script}"):
            yield f"scripts.{script}: not found; use `domainbed-icrm {command}`"
        elif own := ", ".join(sorted(fork_flags(command))):
            yield f"scripts.{script}: recognised, except {own}, which a plugin's job refuses"
        else:
            yield f"scripts.{script}: recognised"
    if checkout.find() is None:
        yield "It is left alone. The domainbed-icrm commands run with the plugins' entries only."


def _wilds() -> str:
    if not (script := next(filter(Path.is_file, map(Path, WILDS_SCRIPTS)), None)):
        return "no run_expt.py here; run doctor in a checkout of WILDS to check that"
    if files := ", ".join(unrecognised(script.parent)):
        return f"{script}: not recognised, and so left alone, because of {files}"
    return f"{script}: recognised"


def _given_way() -> Iterator[str]:
    for kind in get_args(registry.Kind):
        for owner, entry in registry.owned_entries(kind):
            ours = owner == registry.DISTRIBUTION
            if ours and not entry.stand_in and not registry.is_built_in(kind, entry.name):
                marked = registry.built_in(entry.name)
                yield f"the {kind} {entry.name} is another's; ours is {marked}"
            elif not ours and entry.name in registry.host_entries(kind):
                yield f"the {kind} {entry.name} is the checkout's, which hides that of {owner}"
    for name in sorted(registry.contested(plugin_specs())):
        yield f"the hyperparameter {name} is the checkout's; ours is {registry.built_in(name)}"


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
