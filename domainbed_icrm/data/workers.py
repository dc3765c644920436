"""One bounded pool of processes, which serves every environment that is not in memory."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from multiprocessing.connection import wait
from typing import Any

import torch
from PIL import Image, ImageFile
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.data.environment import Environment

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
        notices.tell(*notice)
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
