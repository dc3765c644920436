"""DomainBed's ERM on PACS for against_peers.py, by its own script or by our command."""

import copy
import json
import runpy
import sys
import time
from typing import Any

import numpy as np
import torch
import torchvision
from timing import now
from torch.utils.flop_counter import FlopCounterMode

#: The first steps fill caches and queues.
WARM_UP = 3


def main(side: str, data_dir: str, device: str, steps: str, hparams: str, folder: str) -> Any:
    sys.dont_write_bytecode = True
    sys.modules["outdated"] = None  # Or wilds would ask the network for its newest version.
    for name in ("resnet18", "resnet50"):  # Pretrained weights take the same time, and a download.
        build = getattr(torchvision.models, name)
        setattr(torchvision.models, name, lambda *_, build=build, **__: build())
    from domainbed.algorithms import ERM

    update, ends, found = ERM.update, [], {"clock": time.time()}

    def timed(algorithm: Any, minibatches: Any, *more: Any) -> Any:
        if not ends:
            network = copy.deepcopy(algorithm.network).to("meta")
            with FlopCounterMode(display=False) as counter:
                network(torch.cat([x.to("meta") for x, _ in minibatches])).sum().backward()
            found["flops"] = counter.get_total_flops()
        losses = update(algorithm, minibatches, *more)
        ends.append(now(device))
        return losses

    ERM.update = timed
    flags = ["--algorithm", "ERM", "--dataset", "PACS", "--data_dir", data_dir, "--steps", steps]
    flags += ["--hparams", hparams, "--output_dir", folder]
    if side == "ours":
        from domainbed_icrm.cli.main import main as command

        assert not command(["train", *flags])
    else:
        sys.argv[1:] = flags
        runpy.run_module("domainbed.scripts.train", run_name="__main__")
    return found | {"step": np.diff(ends[WARM_UP:]).mean()}


if __name__ == "__main__":
    print(json.dumps(main(*sys.argv[1:])), file=sys.__stdout__)
