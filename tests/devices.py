"""Ways to see, without a GPU, what one would be asked to do."""

from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.train.training import Training
from tests.helpers import tiny

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
#: It has shapes but no values, so reading one back is an error.
META = torch.device("meta")


def training_on(device, name="ICRM", dataset="RotatedDigits", data_dir=None, **hparams):
    return Training(
        JobArgs(data_dir, dataset, name, hparams=tiny(**hparams)).experiment(), torch.device(device)
    )


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func] += 1
        return func(*args, **(kwargs or {}))


class Recording(TorchDispatchMode):
    """As a CUDA graph: a replay runs the same kernels on the same memory, and no Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("called a synchronizing operation")
        result = func(*args, **(kwargs or {}))
        if not func.is_view and func.namespace == "aten":
            self.calls.append((func, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def replay(self):
        for func, args, kwargs, result in self.calls:
            for old, new in zip(*map(tree_leaves, (result, func(*args, **kwargs))), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)


@contextmanager
def record_on_cpu(work, device):
    with Recording() as recording:
        result = work()
    yield lambda: recording.replay() or result
