"""Loading examples. One bounded pool of workers serves every environment that is not in memory."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import Tensor
from typing_extensions import Self

from domainbed_icrm import notices
from domainbed_icrm.data.environment import ArrayEnvironment, Environment
from domainbed_icrm.data.sampling import Draw
from domainbed_icrm.data.splits import Split

#: Waits for a load and gives its result.
Pending = Callable[[], Tensor]
EXAMPLES_PER_TASK = 16
BATCHES_AHEAD = 2
TERM_GRACE_SECONDS = 30

_worker_environments: Sequence[Environment] = ()


class Loader:
    """The pool starts with the first load that needs it, so in-memory data starts no process."""

    def __init__(self, environments: Sequence[Environment] = (), workers: int = 0) -> None:
        self.on_disk = [env for env in environments if not env.in_memory] if workers else []
        self.slots = {id(env): slot for slot, env in enumerate(self.on_disk)}
        self.workers = workers
        self.pool: ProcessPoolExecutor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)

    def request(
        self, env: Environment, indices: np.ndarray, seeds: np.ndarray | None = None
    ) -> Pending:
        if id(env) in self.slots and self.pool is None:
            self._start_pool()
        if id(env) not in self.slots or self.pool is None:
            return lambda: env.load(indices, seeds)
        tasks = []
        for start in range(0, len(indices), EXAMPLES_PER_TASK):
            part = slice(start, start + EXAMPLES_PER_TASK)
            part_seeds = None if seeds is None else seeds[part]
            tasks.append(self.pool.submit(_load, self.slots[id(env)], indices[part], part_seeds))
        return lambda: torch.from_numpy(np.concatenate([_received(*t.result()) for t in tasks]))

    def _start_pool(self) -> None:
        try:
            packed = pickle.dumps(self.on_disk)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            # DomainBed forks its workers, so its datasets may hold a lambda or an open file.
            notices.note(f"The data cannot be sent to workers ({error}), so none is started.")
            self.on_disk, self.slots = [], {}
            return
        # Spawned, since a forked worker would inherit the job's lock and torch's threads.
        spawn = multiprocessing.get_context("spawn")
        settings = (packed, ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS)
        self.pool = ProcessPoolExecutor(self.workers, spawn, _start_worker, settings)

    def batches(self, env: Environment, index_lists: Iterator[np.ndarray]) -> Iterator[Tensor]:
        """Loads a little ahead of its consumer."""
        queue: deque[Pending] = deque()
        for indices in index_lists:
            queue.append(self.request(env, indices))
            if len(queue) > BATCHES_AHEAD:
                yield queue.popleft()()
        while queue:
            yield queue.popleft()()

    def passes(self, split: Split, width: int) -> Iterator[tuple[np.ndarray, Tensor]]:
        """The whole split in order, `width` examples at a time: their rows, and their inputs."""
        groups = np.split(np.arange(len(split)), range(width, len(split), width))
        loaded = self.batches(split.env, (split.indices[rows] for rows in groups))
        return zip(groups, loaded, strict=True)

    def minibatch(self, splits: Sequence[Split], draw: Draw) -> Callable[[], tuple[Tensor, Tensor]]:
        """Start loading a training minibatch, whose examples may come from several splits."""
        numbers = draw.splits.tolist()
        drawn = sorted(set(numbers))
        if len(drawn) == 1:
            split = splits[drawn[0]]
            indices = split.indices[draw.rows]
            pending = self.request(split.env, indices, draw.seeds)
            return lambda: (pending(), torch.from_numpy(split.env.labels[indices]))
        if _convert_alike([splits[number].env for number in drawn]):
            return lambda: _gather([splits[number] for number in numbers], draw.rows.tolist())
        labels, parts = np.empty(len(draw), np.int64), []
        for number in drawn:
            split, mask = splits[number], draw.splits == number
            indices = split.indices[draw.rows[mask]]
            labels[mask] = split.env.labels[indices]
            parts.append(self.request(split.env, indices, draw.seeds[mask]))

        def result() -> tuple[Tensor, Tensor]:
            as_drawn = np.argsort(np.argsort(draw.splits, kind="stable"))
            return torch.cat([part() for part in parts])[as_drawn], torch.from_numpy(labels)

        return result


def _convert_alike(environments: Sequence[Any]) -> bool:
    """A subclass may load in its own way, so only plain arrays count."""
    first = environments[0]
    return all(
        type(env) is ArrayEnvironment and env.convert == first.convert for env in environments
    )


def _gather(splits: Sequence[Any], rows: Sequence[int]) -> tuple[Tensor, Tensor]:
    """One row of each split, converted together: a `load` for each would rival the step itself."""
    picks = [(split.env, split.indices[row]) for split, row in zip(splits, rows, strict=True)]
    x = np.array([env.rows[index] for env, index in picks])
    y = np.array([env.labels[index] for env, index in picks])
    return splits[0].env.convert(torch.from_numpy(x)), torch.from_numpy(y)


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU overlaps its work."""
    return x.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else x.to(device)


def _start_worker(packed: bytes, truncated_images: bool, max_pixels: int | None) -> None:
    global _worker_environments
    _worker_environments = pickle.loads(packed)
    # The host sets these for its datasets when it is imported, which may not happen here.
    ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = truncated_images, max_pixels
    torch.set_num_threads(1)
    # A signal to the whole process group is the job's to handle: it saves, then ends the pool.
    # A broken pool also ends its workers by SIGTERM, so they obey it after a while.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    leave = threading.Timer(TERM_GRACE_SECONDS, os._exit, [1])
    leave.daemon = True
    signal.signal(signal.SIGTERM, lambda *_: None if leave.is_alive() else leave.start())
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        wait([parent.sentinel])
        os._exit(1)


def _load(
    slot: int, indices: np.ndarray, seeds: np.ndarray | None
) -> tuple[np.ndarray, list[notices.Notice]]:
    with notices.held() as untold:
        # As numpy, so that it travels by pipe: containers have little shared memory.
        return _worker_environments[slot].load(indices, seeds).numpy(), untold


def _received(x: np.ndarray, untold: list[notices.Notice]) -> np.ndarray:
    for notice in untold:
        notices.tell(*notice)
    return x
