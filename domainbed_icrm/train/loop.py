"""The training loop: steps and checkpoints. A `Callback` decides what is kept of them."""

import copy
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from domainbed_icrm import notices, registry
from domainbed_icrm.core import records
from domainbed_icrm.core.predictor import Predictor
from domainbed_icrm.core.records import Pilot, Record, Search
from domainbed_icrm.data.environment import NON_FINITE
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.methods.base import FittedAtOnce
from domainbed_icrm.models.trained import TrainedModel
from domainbed_icrm.notices import progress_bar
from domainbed_icrm.runtime.state import load_weights
from domainbed_icrm.settings import Hparams
from domainbed_icrm.storage.info import ModelInfo
from domainbed_icrm.train.pilot import divide_outputs, run_pilot
from domainbed_icrm.train.scoring import (
    facts_of,
    history_line,
    score_job,
    summary,
    warn_if_idle,
)
from domainbed_icrm.train.training import Training
from domainbed_icrm.train.unused import unused_hparams, warn_of_unused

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


class Callback:
    """Follows a loop. Of several processes, only the first hears of checkpoints and the end."""

    def on_train_begin(self) -> Progress:
        """It may put the training back where it was, and say how far that is."""
        return Progress()

    def on_step_begin(self) -> None: ...

    def on_checkpoint(self, progress: Progress, seconds_left: float) -> None:
        """The weights are those of `progress.record`, to which it may add."""

    def should_stop(self) -> bool:
        """It is asked between steps, and between the passes of an evaluation."""
        return False

    def on_stop(self, progress: Progress) -> None: ...

    def on_train_end(self, progress: Progress) -> None: ...


class Loop:
    def __init__(
        self, training: Training, callback: Callback, eval_batch_size: int | None = None
    ) -> None:
        self.training, self.callback, self.group = training, callback, training.group
        self.evaluator = Evaluator(
            training.method,
            training.experiment.trial_seed,
            training.loader,
            eval_batch_size,
            self._abandon_evaluation_if_asked,
            training.data.parts("train", "in"),
        )
        self.progress = Progress()
        self._unread: list[Mapping[str, Any]] = []
        self._caveats: list[str] = []
        self._first_weights = _weight_sum(training)

    def run(self, show_progress: bool | None = None) -> None:
        training = self.training
        self.progress = self.callback.on_train_begin()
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
        if self.group.is_main:
            self.callback.on_train_end(self.progress)

    def _plan(self, show_progress: bool | None) -> None:
        if not (pilot := self.progress.pilot):
            # A process that stopped alone would leave the others waiting.
            heartbeat = self._abandon_evaluation_if_asked if self.group.size == 1 else lambda: None
            pilot = self.progress.pilot = run_pilot(self.training, heartbeat, show_progress)
            self._first_weights = _weight_sum(self.training)
            # Processes on unlike devices may find different values.
            pilot["steps"] = int(self.group.total(pilot["steps"] if self.group.is_main else 0))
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
        self.callback.on_step_begin()
        may_look = self.group.size == 1 or self.progress.steps_done % SYNC_EVERY == 0
        if may_look and self.group.anyone(self.callback.should_stop()):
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
        every = self.training.hparams["checkpoint_freq"]
        on_schedule = step % every == 0 or step == self.training.n_steps - 1
        # An untrained model's scores are of no use where a later checkpoint is sure to be taken.
        is_settled = self.progress.pilot or self.training.settings.select_last
        first = 1 if is_settled and self.training.n_steps > 1 else 0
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
        self.callback.on_checkpoint(progress, seconds_left)

    def _score(self, is_last: bool) -> Record:
        training, evaluator, search = self.training, self.evaluator, None
        hparams: Hparams = training.hparams
        if training.method.adapter_class:
            evaluator, search = self._prepare_adapter(is_last)
            hparams = hparams if evaluator is self.evaluator else hparams | evaluator.method.hparams
        record = score_job(evaluator, training.scored, hparams, training.n_steps)
        if search:
            record[records.KEY]["search"] = search
        return record | {"hparams": dict(registry.for_checkout(hparams))}

    def _prepare_adapter(self, is_last: bool) -> tuple[Evaluator, Search | None]:
        """It learns from the training domains, and at the end chooses its settings."""
        from domainbed_icrm.evaluation.search import choose_settings, learn_from_source

        training, evaluator, search = self.training, self.evaluator, None
        if is_last and not training.experiment.hparams_seed:  # Other draws are a search themselves.
            sizes, fixed = [max(training.settings.context_sizes)], training.experiment.chosen
            evaluator, search = choose_settings(
                evaluator, training.hparams, training.data, sizes, fixed=fixed
            )
        return evaluator, learn_from_source(evaluator, training.data) or search

    def _warn_of_no_effect(self, record: Record) -> None:
        training = self.training
        warn_if_idle(training.entry.name, record[records.KEY].get("adaptation", {}))
        takes_steps = training.method.trains and not isinstance(training.method, FittedAtOnce)
        should_move = training.settings.lr and takes_steps
        if should_move and _weight_sum(training) == self._first_weights:
            notices.caveat(
                "The training changed no weight, so the scores are an untrained model's."
            )

    def _make_record(self) -> Record:
        training, step = self.training, self.progress.steps_done - 1
        is_last = step == training.n_steps - 1
        with training.autocast():
            scores = self._score(is_last)
        if is_last:
            self._warn_of_no_effect(scores)
        before = (self.progress.record or {}).get(records.KEY, {}).get("caveats", [])
        scores[records.KEY] |= facts_of(training.original, [*before, *self._caveats])
        scores[records.KEY]["backbone_revision"] = training.backbone_revision
        if self.progress.pilot:
            scores[records.KEY]["pilot"] = dict(self.progress.pilot)
        smallest = min(len(parts["in"]) for parts in training.data.splits if "in" in parts)
        on_gpu = training.device.type == "cuda"
        return {
            **{name: total / count for name, (total, count) in self.progress.losses.items()},
            **scores,
            "step": step,
            "epoch": step * training.settings.batch_size / smallest,
            "mem_gb": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0.0,
            "args": training.args,
        }

    def _abandon_evaluation_if_asked(self) -> None:
        if self.callback.should_stop():
            raise StoppedError

    def _stop(self) -> None:
        self._read_losses()
        if self.group.is_main:
            self.callback.on_stop(self.progress)
        self.group.anyone(True)  # torchrun ends all processes once one has exited.
        raise StoppedError


def _weight_sum(training: Training) -> float:
    return sum(float(p.detach().abs().sum()) for p in training.algorithm.parameters())


class KeepBest(Callback):
    """Keeps every record in memory, and the weights that were best on validation data."""

    def __init__(self, algorithm: torch.nn.Module) -> None:
        self.algorithm = algorithm
        self.records: list[Record] = []

    def on_checkpoint(self, progress: Progress, seconds_left: float) -> None:
        assert progress.record
        self.records.append(progress.record)
        if progress.record["step"] == progress.best_step:
            self.best_record = progress.record
            self.best_weights = copy.deepcopy(self.algorithm.state_dict())


def train_model(training: Training, checkpoint: str, progress: bool | None) -> TrainedModel:
    """Trains in memory, and hands over the algorithm at the "selected" or the "last" checkpoint."""
    algorithm = training.algorithm
    training.warn()
    where = f"{training.entry.name} on {training.experiment.source.name}"
    warn_of_unused(unused_hparams(training), where)
    kept = KeepBest(algorithm)
    Loop(training, kept).run(progress)
    record = kept.best_record if checkpoint == "selected" else kept.records[-1]
    if record is not kept.records[-1]:
        load_weights(algorithm, kept.best_weights)
    info = ModelInfo.of(training.entry, training.method.task, training.original, record)
    _ready_to_predict(algorithm, info.hparams)
    return TrainedModel(algorithm, info, list(map(history_line, kept.records)))


def _ready_to_predict(algorithm: torch.nn.Module, hparams: Hparams) -> None:
    """Frees the gradients and the optimizers' moments, and gives an adapter its chosen settings."""
    algorithm.zero_grad()
    for part in algorithm.modules():
        for value in vars(part).values():
            if isinstance(value, torch.optim.Optimizer):
                value.state.clear()
        if isinstance(part, Predictor) and part.adapter_class:
            part.hparams.update(hparams)
