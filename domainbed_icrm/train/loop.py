"""The training loop: steps and checkpoints. A `Store` decides what is kept of them."""

import copy
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from domainbed_icrm import notices
from domainbed_icrm.core import records
from domainbed_icrm.core.records import Pilot, Record
from domainbed_icrm.core.registry import for_checkout
from domainbed_icrm.data.environment import NON_FINITE
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.eval_context import Evaluator, form_of
from domainbed_icrm.evaluation.search import choose_settings, learn_from_source
from domainbed_icrm.notices import progress_bar
from domainbed_icrm.train.pilot import divide_outputs, run_pilots
from domainbed_icrm.train.recording import (
    cost_of,
    facts_of,
    history_line,
    score_job,
    summary,
    warn_if_idle,
)
from domainbed_icrm.train.training import Training

#: Steps between the looks that make an accelerator, or the other processes, wait.
SYNC_EVERY = 20


class StoppedError(Exception):
    """A signal asked the job to stop, and it has saved."""


@dataclass
class Progress:
    """What a resume point holds besides the algorithm and the random state."""

    steps_done: int = 0
    #: name -> (sum, count) of what `update` reported since the last checkpoint
    losses: dict[str, tuple[float, int]] = field(default_factory=dict)
    #: The latest record.
    record: Record | None = None
    best_step: int = -1
    best_score: float = -math.inf
    pilot: Pilot | None = None


class Store(Protocol):
    """Only the first process is asked to save."""

    def begin(self, training: Training) -> Progress:
        """Put the training back where it was, if it has begun before."""

    def save_checkpoint(self, training: Training, progress: Progress, seconds_left: float) -> None:
        """The weights are those of `progress.record`."""

    def settle(self, wait: bool) -> None:
        """A checkpoint may be written in the background. Finish it, or raise its error."""

    def save_pause(self, training: Training, progress: Progress) -> None: ...

    def save_end(self, training: Training, progress: Progress) -> None: ...


class Loop:
    def __init__(
        self,
        training: Training,
        store: Store,
        stop_requested: Callable[[], bool] = lambda: False,
        eval_batch_size: int | None = None,
    ) -> None:
        self.training, self.store, self.group = training, store, training.group
        self.stop_requested = stop_requested
        self.evaluator = Evaluator(
            training.method,
            training.experiment.trial_seed,
            training.loader,
            eval_batch_size,
            form_of(training.method, training.hparams),
            self._abandon_evaluation_if_asked,
            training.data.parts("train", "in"),
        )
        self.progress = Progress()
        self._unread: list[Mapping[str, Any]] = []
        self._caveats: list[str] = []
        self._first_weights = _weight_sum(training)

    def run(self, show_progress: bool | None = None) -> None:
        training = self.training
        self.progress = self.store.begin(training)
        try:
            with training.running(), notices.collecting() as self._caveats:
                show_progress = show_progress if self.group.is_main else False
                if training.settings.early_stopping and training.method.trains:
                    self._plan(show_progress)
                self._train(show_progress)
        except DivergedError as error:
            if cause := notices.told(NON_FINITE):
                raise UserError(f"{cause} Because of them, {error}.") from error
            raise
        finally:
            self.store.settle(wait=True)
        if self.group.is_main:
            self.store.save_end(training, self.progress)

    def _plan(self, show_progress: bool | None) -> None:
        if not (pilot := self.progress.pilot):
            # A process that stopped alone would leave the others waiting.
            heartbeat = self._abandon_evaluation_if_asked if self.group.size == 1 else bool
            pilot = self.progress.pilot = run_pilots(self.training, heartbeat, show_progress)
            # Processes on unlike devices may find different values.
            pilot["steps"] = int(self.group.total(pilot["steps"] * self.group.is_main))
        self.training.stop_after(pilot["steps"])

    def _train(self, show_progress: bool | None) -> None:
        n_steps, first = self.training.n_steps, self.progress.steps_done
        with progress_bar(self.training.entry.name, n_steps, first, show_progress) as bar:
            started = time.monotonic()
            while True:
                done = self.progress.steps_done
                if self._checkpoint_is_due():
                    pace = (time.monotonic() - started) / max(1, done - first)
                    self._checkpoint(pace * (n_steps - done) if done > first + 1 else 0)
                    if self.group.is_main and self.progress.record:
                        bar.set_postfix_str(summary(self.progress.record))
                if done == n_steps:
                    break
                self._step()
                bar.update()

    def _step(self) -> None:
        self.store.settle(wait=False)
        may_look = self.group.size == 1 or self.progress.steps_done % SYNC_EVERY == 0
        if may_look and self.group.anyone(self.stop_requested()):
            self._stop()
        started = time.perf_counter()
        losses = self.training.step(self.progress.steps_done)
        self.progress.steps_done += 1
        self._unread.append({**losses, "step_time": time.perf_counter() - started})
        pilot, is_last = self.progress.pilot, self.progress.steps_done == self.training.n_steps
        if pilot and is_last and not divide_outputs(self.training, pilot["temperature"]):
            pilot["temperature"] = 1.0
        if self.training.device.type == "cpu" or len(self._unread) >= SYNC_EVERY:
            self._read_losses()

    def _read_losses(self) -> None:
        unread, self._unread = self._unread, []
        for age, losses in enumerate(unread, -len(unread)):
            for name, reported in losses.items():
                value = float(reported)
                if math.isfinite(value):
                    total, count = self.progress.losses.get(name, (0.0, 0))
                    self.progress.losses[name] = (total + value, count + 1)
                elif self.group.is_main and ("loss" in name or name == "nll"):
                    raise DivergedError(
                        f"{name} was {value} at step {self.progress.steps_done + age}"
                    )

    def _checkpoint_is_due(self) -> bool:
        step, record = self.progress.steps_done - 1, self.progress.record
        on_schedule = step % self.training.checkpoint_freq == 0 or step == self.training.n_steps - 1
        first = 1 if self.progress.pilot and self.training.n_steps > 1 else 0
        return step >= first and on_schedule and (record is None or record["step"] < step)

    def _checkpoint(self, seconds_left: float) -> None:
        self._read_losses()
        abandoned, record = False, {"step": self.progress.steps_done - 1}
        if self.group.is_main:
            try:
                record = self._make_record()
            except StoppedError:
                abandoned = True
        if self.group.anyone(abandoned):
            self._stop()
        progress = self.progress
        progress.record, progress.losses = record, {}
        if not self.group.is_main:
            return
        score = records.selection_score(record)
        if score is None or score > progress.best_score or self.training.settings.select_last:
            progress.best_step = record["step"]
            progress.best_score = -math.inf if score is None else score
        self.store.save_checkpoint(self.training, progress, seconds_left)

    def _make_record(self) -> Record:
        training, step = self.training, self.progress.steps_done - 1
        evaluator, data, hparams, search = self.evaluator, training.data, training.hparams, None
        is_last, size = step == training.n_steps - 1, max(training.settings.context_sizes)
        with training.autocast():
            if is_last and not training.experiment.hparams_seed:
                # Other draws are a search themselves.
                fixed = training.experiment.chosen
                evaluator, search = choose_settings(evaluator, hparams, data, [size], fixed=fixed)
                hparams = hparams | (search["chosen"] if search else {})
            search = learn_from_source(evaluator, data) or search
            scores = score_job(evaluator, data, hparams, training.n_steps)
            if is_last and "test" in data.roles:
                scores[records.KEY] |= cost_of(evaluator, data, size, None)
                warn_if_idle(training.entry.name, scores[records.KEY].get("adaptation", {}))
        should_move = is_last and training.settings.lr and training.method.trains
        if should_move and _weight_sum(training) == self._first_weights:
            notices.caveat(
                "The training changed no weight, so the scores are an untrained model's."
            )
        before = (self.progress.record or {}).get(records.KEY, {}).get("caveats", [])
        scores[records.KEY] |= {
            "budget": training.budget,
            "backbone_revision": training.backbone_revision,
            "origin": training.origin,
            "unused_hparams": sorted(training.unused),
            **({"search": search} if search else {}),
            **({"pilot": dict(self.progress.pilot)} if self.progress.pilot else {}),
            **facts_of(training.original, [*before, *self._caveats]),
        }
        smallest = min(len(parts["in"]) for parts in training.data.splits if "in" in parts)
        on_gpu = training.device.type == "cuda"
        return {
            **{name: total / count for name, (total, count) in self.progress.losses.items()},
            **scores,
            "step": step,
            "epoch": step * training.settings.batch_size / smallest,
            "mem_gb": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0.0,
            "args": training.args,
            "hparams": dict(for_checkout(hparams)),
        }

    def _abandon_evaluation_if_asked(self) -> None:
        if self.stop_requested():
            raise StoppedError

    def _stop(self) -> None:
        self._read_losses()
        if self.group.is_main:
            self.store.save_pause(self.training, self.progress)
        self.group.anyone(True)  # torchrun ends all processes once one has exited.
        raise StoppedError


def _weight_sum(training: Training) -> float:
    return sum(float(p.detach().abs().sum()) for p in training.algorithm.parameters())


class MemoryStore:
    def __init__(self) -> None:
        self.records: list[Record] = []
        #: What the model files would hold, under "selected" and "last".
        self.models: dict[str, dict[str, Any]] = {}

    def begin(self, training: Training) -> Progress:
        return Progress()

    def save_checkpoint(self, training: Training, progress: Progress, seconds_left: float) -> None:
        assert progress.record
        self.records.append(progress.record)
        if progress.record["step"] == progress.best_step:
            self.models["selected"] = copy.deepcopy(training.contents(progress.record))

    def settle(self, wait: bool) -> None:
        """Nothing is written."""

    def save_pause(self, training: Training, progress: Progress) -> None:
        """There is nowhere to resume from."""

    def save_end(self, training: Training, progress: Progress) -> None:
        self.models["last"] = training.contents(self.records[-1])


def train_in_memory(training: Training, checkpoint: str, progress: bool | None) -> dict[str, Any]:
    """Gives what the model's file would hold, for the "selected" or the "last" checkpoint."""
    training.warn()
    store = MemoryStore()
    Loop(training, store).run(progress)
    return store.models[checkpoint] | {"history": list(map(history_line, store.records))}
