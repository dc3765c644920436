"""Imported once by the pool's fork server, so that no job pays for these imports."""

import importlib
import os
from contextlib import suppress

from domainbed_icrm.jobs.provenance import remember_sources
from domainbed_icrm.runtime.process import starting_up

# Asking the CUDA driver here would spoil CUDA for every forked job; NVML is safe to ask.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

with starting_up():
    # Creating the first optimizer imports `_dynamo`.
    for module in ("domainbed_icrm.cli.train", "domainbed_icrm.jobs.job", "torch._dynamo"):
        importlib.import_module(module)
    with suppress(Exception):  # Without a usable host, the jobs that need one report why.
        for module in ("algorithms", "datasets"):
            importlib.import_module("domainbed_icrm.host.domainbed.classes").host_module(module)
    remember_sources()
