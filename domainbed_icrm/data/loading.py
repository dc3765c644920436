"""Loading examples onto a device, from memory or through workers."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, cached_property, partial
from itertools import accumulate, pairwise
from multiprocessing.connection import wait
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import Tensor
from typing_extensions import Self

from domainbed_icrm import notices
from domainbed_icrm.data.environment import Environment, Split, Table
from domainbed_icrm.runtime.devices import to_device

#: The data's share of the device's free memory. The rest is for the step, and for other jobs.
MAX_SHARE = 1 / 8
#: On a CPU the rows would be a copy, so only a small one is made.
ROOM_ON_A_CPU = 2**28
EXAMPLES_PER_TASK = 16
BATCHES_AHEAD = 2
TERM_GRACE_SECONDS = 30

#: Waits for a load and gives its result.
Pending = Callable[[], Tensor]
#: A result, and what the worker would have said.
Answer = tuple[Any, list[notices.Notice]]
Item = TypeVar("Item")
#: From each example's environment, index and seed to the inputs.
Gather = Callable[[np.ndarray, np.ndarray, np.ndarray | None], Tensor]


def room_on(device: torch.device | None) -> float:
    return MAX_SHARE * torch.cuda.mem_get_info(device)[0] if device and device.type == "cuda" else 0


class Resident:
    """The rows of environments with one kind of `Table`, which stay on the device if they fit."""

    def __init__(self, environments: Sequence[Environment], device: torch.device | None) -> None:
        self.environments, self.device = environments, device
        self.has_room = bool(room_on(device))
        self.table = cache(lambda env: env.table())
        starts = accumulate(map(len, environments), initial=0)
        self._starts = dict(zip(environments, starts, strict=False))

    def shared_table(self, environments: Sequence[Environment]) -> Table | None:
        """The first one's, if all have tables of its kind."""
        tables = list(map(self.table, environments))
        return tables[0] if all(own and own.kind == tables[0].kind for own in tables) else None

    def gather(self, environments: Sequence[Environment]) -> Gather | None:
        """None unless all their rows are in one tensor, which is made at the first call."""
        if any(env not in self._starts for env in environments) or (held := self.held) is None:
            return None
        table = self.table(environments[0])
        starts = np.array([self._starts[env] for env in environments])

        def gather(numbers: np.ndarray, indices: np.ndarray, seeds: np.ndarray | None) -> Tensor:
            places = to_device(torch.from_numpy(starts[numbers] + indices), self.device)
            return table.finish(held.index_select(0, places), seeds)

        return gather

    @cached_property
    def held(self) -> Tensor | None:
        sizes, like = list(map(len, self.environments)), self.shared_table(self.environments)
        if not like or sum(sizes) * like.first_row.nbytes > (room_on(self.device) or ROOM_ON_A_CPU):
            return None
        row = torch.tensor(like.first_row)
        held = row.new_empty(sum(sizes), *row.shape, device=self.device)
        for env, rows in zip(self.environments, held.split(sizes), strict=True):
            rows.copy_(torch.from_numpy(self.table(env).read(np.arange(len(env)))))
        return held


_worker_environments: dict[int, Environment] = {}


def _start_worker(packed: bytes, truncated_images: bool, max_pixels: int | None) -> None:
    _worker_environments.update(pickle.loads(packed))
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


def _call(slot: int, name: str, *args: object) -> Answer:
    with notices.held() as untold:
        result = getattr(_worker_environments[slot], name)(*args)
    # As numpy, so that it travels by pipe: containers have little shared memory.
    return result.numpy() if isinstance(result, Tensor) else result, untold


class Loader:
    """No process starts before one is needed, so in-memory and cached data start none."""

    def __init__(
        self,
        environments: Sequence[Environment] = (),
        workers: int = 0,
        device: torch.device | None = None,
        keeps_pictures: bool = True,
    ) -> None:
        """Without `keeps_pictures`, it reads the picture cache but adds nothing to it."""
        self.workers, self.device, self.keeps_pictures = workers, device, keeps_pictures
        self.resident = Resident(environments, device)
        #: The environments that workers load, with their numbers there.
        self.slots = {env: i for i, env in enumerate(environments) if workers and not env.in_memory}
        self._threads = ThreadPoolExecutor(max(1, workers))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        if pool := vars(self).get("_pool"):
            pool.shutdown(cancel_futures=True)

    def request(
        self, env: Environment, indices: np.ndarray, seeds: np.ndarray | None = None
    ) -> Pending:
        return self.examples([env], np.zeros(len(indices), int), indices, seeds)

    def examples(
        self,
        environments: Sequence[Environment],
        numbers: np.ndarray,
        indices: np.ndarray,
        seeds: np.ndarray | None = None,
    ) -> Pending:
        """Start loading example `indices[i]` of `environments[numbers[i]]`, for each i."""
        distinct, owner = np.unique(numbers, return_inverse=True)
        owners = [environments[number] for number in distinct.tolist()]
        if self.resident.has_room and (gather := self.resident.gather(owners)):
            return partial(gather, owner, indices, seeds)

        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1), len(numbers)]
        spans = [slice(*pair) for pair in pairwise(edges)]
        runs = [(environments[numbers[span.start]], indices[span]) for span in spans]
        if table := self.resident.shared_table(owners):
            rows = np.concatenate([self.resident.table(env).read(own) for env, own in runs])
            return lambda: table.finish(to_device(torch.from_numpy(rows), self.device), seeds)
        pipeline = owners[0].pipeline
        if pipeline and all(env.pipeline == pipeline for env in owners):
            return pipeline.request(self, runs, seeds)
        parts = []
        for (env, _), span in zip(runs, spans, strict=True):
            places = np.arange(span.start, span.stop)
            for own in in_batches(places, EXAMPLES_PER_TASK if env in self.slots else len(places)):
                own_seeds = None if seeds is None else seeds[own]
                parts.append(self.start(self.call, env, "load", indices[own], own_seeds))
        return lambda: to_device(torch.cat([torch.as_tensor(p()) for p in parts]), self.device)

    def passes(self, split: Split, width: int) -> Iterator[tuple[np.ndarray, Tensor]]:
        """The whole split in order, `width` examples at a time: their rows, and their inputs."""
        batches = in_batches(np.arange(len(split)), width)
        return prefetched(batches, lambda rows: self.request(split.env, split.indices[rows]))

    def start(self, task: Callable[..., Answer], env: Environment, *args: object) -> Any:
        """Gives a function that waits for `task(env, *args)`. With workers, it runs ahead."""
        answer = partial(task, env, *args)
        wait_for = self._threads.submit(answer).result if self._is_served(env) else answer

        def result() -> Any:
            found, untold = wait_for()
            for notice in untold:
                notices.tell(notice)
            return found

        return result

    def call(self, env: Environment, method: str, *args: object) -> Answer:
        """A task, or part of one. From a worker, a tensor comes back as an array."""
        if self._is_served(env):
            return self._pool.submit(_call, self.slots[env], method, *args).result()
        return getattr(env, method)(*args), []

    def _is_served(self, env: Environment) -> bool:
        return env in self.slots and self._pool is not None

    @cached_property
    def _pool(self) -> Any:
        try:
            packed = pickle.dumps({slot: env for env, slot in self.slots.items()})
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            # DomainBed forks its workers, so its datasets may hold a lambda or an open file.
            notices.note(f"The data cannot be sent to workers ({error}), so none is started.")
            return None
        # Spawned, since a forked worker would inherit the job's lock and torch's threads.
        spawn = multiprocessing.get_context("spawn")
        settings = (packed, ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS)
        return ProcessPoolExecutor(self.workers, spawn, _start_worker, settings)


def in_batches(rows: np.ndarray, size: int) -> list[np.ndarray]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def prefetched(
    items: Iterable[Item], request: Callable[[Item], Pending]
) -> Iterator[tuple[Item, Tensor]]:
    """Each item with its inputs, which are requested before they are needed."""
    queue: deque[tuple[Item, Pending]] = deque()
    for item in items:
        queue.append((item, request(item)))
        if len(queue) > BATCHES_AHEAD:
            first, pending = queue.popleft()
            yield first, pending()
    for item, pending in queue:
        yield item, pending()
