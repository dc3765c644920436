"""One job on several processes, as `torchrun` starts them. A lone process is a group of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

#: The others wait this long while the first process evaluates.
PATIENCE = timedelta(hours=24)


class Group:
    def __init__(self) -> None:
        launched = "TORCHELASTIC_RUN_ID" in os.environ
        self.size = int(os.environ["WORLD_SIZE"]) if launched else 1
        self.rank = int(os.environ["RANK"]) if launched else 0
        self.is_main = self.rank == 0
        #: This process's fraction of the current step's examples.
        self.share = 1.0
        self._replica: nn.Module | None = None
        self._device = torch.device("cpu")

    @contextmanager
    def joined(self, device: torch.device) -> Iterator[None]:
        if self.size > 1:
            self._device = device
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
        try:
            yield
        finally:
            if self.size > 1:
                dist.destroy_process_group()

    def total(self, value: float | Tensor) -> float | Tensor:
        """The sum over the processes; all must call it."""
        if self.size == 1:
            return value
        summed = torch.as_tensor(value, dtype=torch.float32, device=self._device).clone()
        dist.all_reduce(summed)
        return summed

    def anyone(self, flag: bool) -> bool:
        return bool(self.total(float(flag)))

    @contextmanager
    def replicated(self, algorithm: Any) -> Iterator[None]:
        """Lend the algorithm a DDP wrapper for one update, so saved weights keep their names."""
        if self.size == 1:
            yield
            return
        network = algorithm.network
        if self._replica is None:
            self._replica = DistributedDataParallel(network)
            self._replica.register_comm_hook(self, _weighted_sum)
        algorithm.network = self._replica
        try:
            yield
        finally:
            algorithm.network = network


def _weighted_sum(group: Group, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's plain mean would be wrong when 10 sequences are dealt to 8 processes."""
    work = dist.all_reduce(bucket.buffer().mul_(group.share), async_op=True)
    return work.get_future().then(lambda future: future.value()[0])
