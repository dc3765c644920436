"""One job on several processes, as `torchrun` starts them. A lone process is a group of one."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from domainbed_icrm.torch_versions import before_step

#: The others wait this long while the first process evaluates.
PATIENCE = timedelta(hours=24)


class Group:
    def __init__(self, alone: bool = False) -> None:
        launched = "TORCHELASTIC_RUN_ID" in os.environ and not alone
        self.size = int(os.environ["WORLD_SIZE"]) if launched else 1
        self.rank = int(os.environ["RANK"]) if launched else 0
        self.is_main = self.rank == 0
        #: This process's fraction of the current step's examples.
        self.share = 1.0
        self._in_step = False
        self._device = torch.device("cpu")
        #: Kept past the group's end. torch 2.2 holds the GIL while it waits for Gloo's threads, and
        #: one that had the last reference to a tensor would wait for the GIL for ever.
        self._latest: deque[Tensor] = deque(maxlen=8)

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
        self._latest.append(summed)
        dist.all_reduce(summed)
        return summed

    def anyone(self, flag: bool) -> bool:
        return bool(self.total(float(flag)))

    def replicate(self, module: nn.Module) -> DistributedDataParallel:
        """Its backward pass exchanges gradients while it computes the others."""
        replica = DistributedDataParallel(module)
        replica.register_comm_hook(self, _weighted_sum)
        return replica

    @contextmanager
    def pooling_gradients(self, algorithm: nn.Module) -> Iterator[None]:
        """For an `update` that DDP cannot wrap: optimizers step on all processes' gradients."""
        if self.size == 1:
            yield
            return
        if not self._in_step:
            for weight in algorithm.parameters():
                first = weight.detach().contiguous()
                dist.broadcast(first, 0)
                weight.data.copy_(first)
            self._in_step = True
        with before_step(self._pool):
            yield

    def _pool(self, optimizer: Optimizer, *_: object) -> None:
        weights = [
            p for group in optimizer.param_groups for p in group["params"] if p.requires_grad
        ]
        reached = torch.tensor([p.grad is not None for p in weights], device=self._device)
        gradients = [torch.zeros_like(p) if p.grad is None else p.grad for p in weights]
        flat = torch.cat([reached.float(), *(g.flatten() for g in gradients)]).mul_(self.share)
        dist.all_reduce(flat)
        anywhere, *sums = flat.split([len(weights), *(p.numel() for p in weights)])
        for number, (weight, gradient, total) in enumerate(
            zip(weights, gradients, sums, strict=True)
        ):
            if weight.grad is not None or anywhere[number]:
                weight.grad = gradient.copy_(total.view(weight.shape))


def _weighted_sum(group: Group, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """DDP's plain mean would be wrong when 10 sequences are dealt to 8 processes."""
    work = dist.all_reduce(bucket.buffer().mul_(group.share), async_op=True)
    return work.get_future().then(lambda future: future.value()[0])
