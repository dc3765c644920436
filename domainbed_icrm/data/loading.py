"""Loading examples onto a device, from memory, from the picture cache or through workers."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from multiprocessing.connection import wait
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image, ImageFile
from torch import Tensor
from typing_extensions import Self

from domainbed_icrm import notices
from domainbed_icrm.core.devices import to_device
from domainbed_icrm.data.cache import Decoded
from domainbed_icrm.data.environment import Environment, Split, Table
from domainbed_icrm.data.pictures import PictureEnvironment, Pictures, Pipeline

#: The data's share of the device's free memory. The rest is for the step, and for other jobs.
MAX_SHARE = 1 / 8
#: On a CPU the rows would be a copy, so only a small one is made.
ROOM_ON_A_CPU = 2**28

#: Neighbouring examples of one environment, as indices into it.
Run = tuple[Environment, np.ndarray]
#: From each example's environment, index and seed to the inputs.
Gather = Callable[[np.ndarray, np.ndarray, np.ndarray], Tensor]


def room_on(device: torch.device | None) -> float:
    return MAX_SHARE * torch.cuda.mem_get_info(device)[0] if device and device.type == "cuda" else 0


@dataclass(frozen=True)
class Form:
    table: Table
    #: Equal for tables whose rows can be stacked and finished together.
    kind: Hashable
    shape: tuple[int, ...]
    dtype: torch.dtype


class Resident:
    """Rows come from the device or from the host, and are the same either way."""

    def __init__(self, candidates: Sequence[Environment], device: torch.device | None) -> None:
        self.candidates, self.device = candidates, device
        self._forms: dict[int, tuple[Environment, Form | None]] = {}
        self._rows: dict[Hashable, Tensor | None] = {}
        self._starts: dict[int, int] = {}

    def form(self, env: Environment) -> Form | None:
        if id(env) not in self._forms:
            form = None
            if table := env.table():
                row = torch.from_numpy(table.read(np.arange(1)))[0]
                form = Form(table, (table.finish, row.shape, row.dtype), row.shape, row.dtype)
            self._forms[id(env)] = env, form
        return self._forms[id(env)][1]

    def rows(self, runs: Sequence[Run], form: Form) -> Tensor:
        """On the device. All the runs are of `form`'s kind."""
        if form.kind not in self._rows:
            self._rows[form.kind] = self._upload(form, room_on(self.device))
        held = self._rows[form.kind]
        if held is not None and all(id(env) in self._starts for env, _ in runs):
            places = np.concatenate([self._starts[id(env)] + indices for env, indices in runs])
            return held[to_device(torch.from_numpy(places), self.device)]
        rows = np.concatenate([self._read(env, indices) for env, indices in runs])
        return to_device(torch.from_numpy(rows), self.device)

    def stacked(self, environments: Sequence[Environment]) -> Gather | None:
        """For examples of many environments, which would each be read alone on a CPU."""
        forms = [self.form(env) for env in environments]
        if not (form := forms[0]) or any(not own or own.kind != form.kind for own in forms):
            return None
        if (held := self._rows.get(form.kind)) is None:
            held = self._rows[form.kind] = self._upload(form, room_on(self.device) or ROOM_ON_A_CPU)
        if held is None or any(id(env) not in self._starts for env in environments):
            return None
        starts = np.array([self._starts[id(env)] for env in environments])

        def gather(numbers: np.ndarray, indices: np.ndarray, seeds: np.ndarray) -> Tensor:
            places = to_device(torch.from_numpy(starts[numbers] + indices), self.device)
            return form.table.finish(held.index_select(0, places), seeds)

        return gather

    def _read(self, env: Environment, indices: np.ndarray) -> np.ndarray:
        form = self.form(env)
        assert form
        return form.table.read(indices)

    def _upload(self, form: Form, room: float) -> Tensor | None:
        if not room:
            return None
        alike = [
            env for env in self.candidates if (own := self.form(env)) and own.kind == form.kind
        ]
        count = sum(map(len, alike))
        if count * np.prod(form.shape) * form.dtype.itemsize > room:
            return None
        held, start = torch.empty(count, *form.shape, dtype=form.dtype, device=self.device), 0
        for env in alike:
            self._starts[id(env)] = start
            for indices in np.split(np.arange(len(env)), range(4096, len(env), 4096)):
                held[start : start + len(indices)] = torch.from_numpy(self._read(env, indices))
                start += len(indices)
        return held


TERM_GRACE_SECONDS = 30

#: A result, and what the worker would have said.
Answer = tuple[Any, list[notices.Notice]]

_worker_environments: Sequence[Environment] = ()


class Workers:
    """No process starts before the first call, so in-memory and cached data start none."""

    def __init__(self, environments: Sequence[Environment], count: int) -> None:
        self.environments, self.count = environments if count else [], count
        self._slots = {id(env): slot for slot, env in enumerate(self.environments)}
        self._pool: ProcessPoolExecutor | None = None

    def serve(self, env: Environment) -> bool:
        if id(env) in self._slots and self._pool is None:
            self._prepare()
        return id(env) in self._slots

    def call(self, env: Environment, name: str, *args: object) -> Future[Answer]:
        """A method of an environment that they `serve`. A tensor comes back as an array."""
        assert self._pool
        return self._pool.submit(_call, self._slots[id(env)], name, *args)

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _prepare(self) -> None:
        try:
            packed = pickle.dumps(self.environments)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            # DomainBed forks its workers, so its datasets may hold a lambda or an open file.
            notices.note(f"The data cannot be sent to workers ({error}), so none is started.")
            self.environments, self._slots = [], {}
            return
        # Spawned, since a forked worker would inherit the job's lock and torch's threads.
        spawn = multiprocessing.get_context("spawn")
        settings = (packed, ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS)
        self._pool = ProcessPoolExecutor(self.count, spawn, _start_worker, settings)


def received(answer: Answer) -> Any:
    result, untold = answer
    for notice in untold:
        notices.tell(notice)
    return result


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


def _call(slot: int, name: str, *args: object) -> Answer:
    with notices.held() as untold:
        result = getattr(_worker_environments[slot], name)(*args)
    # As numpy, so that it travels by pipe: containers have little shared memory.
    return result.numpy() if isinstance(result, Tensor) else result, untold


#: Waits for a load and gives its result.
Pending = Callable[[], Tensor]
Item = TypeVar("Item")
EXAMPLES_PER_TASK = 16
BATCHES_AHEAD = 2


class Loader:
    def __init__(
        self,
        environments: Sequence[Environment] = (),
        workers: int = 0,
        device: torch.device | None = None,
        keeps_pictures: bool = True,
    ) -> None:
        """Without `keeps_pictures`, it reads the picture cache but adds nothing to it."""
        self.keeps_pictures = keeps_pictures
        self.device, self.resident = device, Resident(environments, device)
        self.workers = Workers([env for env in environments if not env.in_memory], workers)
        #: They read the picture cache, and pass on to the workers what it lacks.
        self._threads = ThreadPoolExecutor(max(1, workers))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(cancel_futures=True)
        self.workers.close()

    def request(
        self, env: Environment, indices: np.ndarray, seeds: np.ndarray | None = None
    ) -> Pending:
        return self._alike([(env, indices)], seeds)

    def examples(
        self,
        environments: Sequence[Environment],
        numbers: np.ndarray,
        indices: np.ndarray,
        seeds: np.ndarray | None = None,
    ) -> Pending:
        """Start loading example `indices[i]` of `environments[numbers[i]]`, for each i."""
        edges = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
        owners = numbers[edges[:-1]].tolist()
        spans = [slice(*pair) for pair in pairwise(edges)]
        runs = [(environments[n], indices[span]) for n, span in zip(owners, spans, strict=True)]
        kinds = [self._kind(environments[number]) for number in set(owners)]
        if kinds[0] is not None and kinds.count(kinds[0]) == len(kinds):
            return self._alike(runs, seeds)
        parts = [
            self._alike([run], None if seeds is None else seeds[span])
            for run, span in zip(runs, spans, strict=True)
        ]
        return lambda: torch.cat([part() for part in parts])

    def passes(self, split: Split, width: int) -> Iterator[tuple[np.ndarray, Tensor]]:
        """The whole split in order, `width` examples at a time: their rows, and their inputs."""
        groups = np.split(np.arange(len(split)), range(width, len(split), width))
        return a_little_ahead(groups, lambda rows: self.request(split.env, split.indices[rows]))

    def _kind(self, env: Environment) -> object:
        """Equal for environments that load together; None for one that loads alone."""
        if form := self.resident.form(env):
            return form.kind
        return env.pipeline if isinstance(env, PictureEnvironment) and env.plain else None

    def _alike(self, runs: Sequence[Run], seeds: np.ndarray | None) -> Pending:
        env, indices = runs[0]
        if form := self.resident.form(env):
            return lambda: form.table.finish(self.resident.rows(runs, form), seeds)
        if isinstance(pipeline := self._kind(env), Pipeline):
            return self._pictures(runs, pipeline, seeds)
        if not self.workers.serve(env):
            return lambda: to_device(env.load(indices, seeds), self.device)
        tasks = [
            self.workers.call(env, "load", indices[part], None if seeds is None else seeds[part])
            for part in _tasks(len(indices))
        ]
        return lambda: to_device(
            torch.from_numpy(np.concatenate([received(task.result()) for task in tasks])),
            self.device,
        )

    def _pictures(
        self, runs: Sequence[Any], pipeline: Pipeline, seeds: np.ndarray | None
    ) -> Pending:
        seeds = pipeline.seeds(np.concatenate([indices for _, indices in runs]), seeds)
        augment = seeds is not None
        work = [(env, own[part].tolist()) for env, own in runs for part in _tasks(len(own))]
        served = all(self.workers.serve(env) for env, _ in runs)

        def packed(answers: Iterable[Answer]) -> Answer:
            found, untold = zip(*answers, strict=True)
            decoded = [picture for part in found for picture in part]
            return Pictures.of(decoded, self.device), [n for part in untold for n in part]

        ahead: Future[Answer] | None = None
        if served:
            tasks = [self._threads.submit(self._decoded, *task, augment, True) for task in work]
            ahead = self._threads.submit(packed, (task.result() for task in tasks))

        def result() -> Tensor:
            here = (self._decoded(*task, augment, False) for task in work)
            batch = received(ahead.result() if ahead else packed(here))
            return pipeline.finish(
                batch._replace(pixels=to_device(batch.pixels, self.device)), seeds
            )

        return result

    def _decoded(
        self, env: PictureEnvironment, indices: list[int], augment: bool, served: bool
    ) -> Answer:
        found = env.cached(indices, augment)
        missing = [index for index, picture in zip(indices, found, strict=True) if not picture]
        new: list[Decoded]
        asked = missing, augment, self.keeps_pictures
        if missing and served:
            new, untold = self.workers.call(env, "decode", *asked).result()
        else:
            new, untold = env.decode(*asked), []
        return [picture or new.pop(0) for picture in found], untold


def _tasks(count: int) -> list[slice]:
    return [slice(start, start + EXAMPLES_PER_TASK) for start in range(0, count, EXAMPLES_PER_TASK)]


def a_little_ahead(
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
