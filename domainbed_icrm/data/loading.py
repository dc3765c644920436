"""Loading examples onto a device, from memory, from the picture cache or through workers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Self

from domainbed_icrm.data.environment import Environment
from domainbed_icrm.data.picture_cache import Decoded
from domainbed_icrm.data.pictures import PictureEnvironment, Pictures, Pipeline
from domainbed_icrm.data.resident import Resident, Run
from domainbed_icrm.data.splits import Split
from domainbed_icrm.data.transfer import to_device
from domainbed_icrm.data.workers import Answer, Workers, received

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
    ) -> None:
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
        if missing and served:
            new, untold = self.workers.call(env, "decode", missing, augment).result()
        else:
            new, untold = env.decode(missing, augment), []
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
