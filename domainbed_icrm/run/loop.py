"""The training loop: steps, checkpoints and exact resume."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from tqdm import tqdm

from domainbed_icrm import records, registry
from domainbed_icrm.errors import DivergedError, UserError
from domainbed_icrm.eval_context import Evaluator, form_of
from domainbed_icrm.files import write_error, write_text
from domainbed_icrm.hparam_owners import for_checkout
from domainbed_icrm.job_folder import JobFolder
from domainbed_icrm.methods import state
from domainbed_icrm.records import Record
from domainbed_icrm.run import checkpoints
from domainbed_icrm.run.recording import facts_of, score_job, summary
from domainbed_icrm.run.same_job import warn_of_other_code
from domainbed_icrm.run.training import Training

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
    #: The latest record, and how many come before it, which version 0.1 needs to resume.
    record: Record | None = None
    earlier_records: int = 0
    best_step: int = -1
    best_score: float = -math.inf


class Loop:
    def __init__(
        self,
        training: Training,
        folder: JobFolder,
        stop_requested: Callable[[], bool],
        eval_batch_size: int | None = None,
    ) -> None:
        self.training, self.folder, self.group = training, folder, training.group
        self.stop_requested = stop_requested
        self.evaluator = Evaluator(
            training.method,
            training.args.trial_seed,
            training.loader,
            eval_batch_size,
            form_of(training.method, training.hparams),
            self._abandon_evaluation_if_asked,
        )
        self.progress = Progress()
        self._unread: list[dict[str, Any]] = []

    def run(self) -> None:
        training = self.training
        if self.folder.resume_point.exists():
            self._resume()
        first = self.progress.steps_done
        hidden = None if self.group.is_main else True  # None: shown on a terminal only
        with tqdm(total=training.n_steps, initial=first, disable=hidden, leave=False) as bar:
            started = time.monotonic()
            while True:
                done = self.progress.steps_done
                if self._checkpoint_is_due():
                    pace = (time.monotonic() - started) / max(1, done - first)
                    self._checkpoint(pace * (training.n_steps - done) if done > first + 1 else 0)
                if done == training.n_steps:
                    break
                self._step()
                bar.update()
        if self.group.is_main:
            self._save_model(self.folder.last_model.name)

    def _step(self) -> None:
        may_look = self.group.size == 1 or self.progress.steps_done % SYNC_EVERY == 0
        if may_look and self.group.anyone(self.stop_requested()):
            self._stop()
        started = time.perf_counter()
        losses = self.training.step(self.progress.steps_done)
        self.progress.steps_done += 1
        self._unread.append({**losses, "step_time": time.perf_counter() - started})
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
        return step >= 0 and on_schedule and (record is None or record["step"] < step)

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
        progress.earlier_records += progress.record is not None
        progress.record, progress.losses = record, {}
        if not self.group.is_main:
            return
        score = records.selection_score(record)
        if score is None or score > progress.best_score:
            progress.best_step = record["step"]
            progress.best_score = -math.inf if score is None else score
        # The resume point goes first: from it alone, `_publish` can be done again after a crash.
        self._save_resume_point()
        self._publish()
        left = f"  {tqdm.format_interval(seconds_left)} left" if seconds_left else ""
        tqdm.write(f"step {record['step']}/{self.training.n_steps - 1}  {summary(record)}{left}")
        with state.leaving_no_trace():
            registry.plugins().hook.domainbed_checkpoint(
                job_dir=self.folder.path, record=record, algorithm=self.training.algorithm
            )

    def _make_record(self) -> Record:
        training, step = self.training, self.progress.steps_done - 1
        with training.autocast():
            scores = score_job(self.evaluator, training.data, training.hparams, training.n_steps)
        scores[records.KEY] |= {
            "budget": training.budget,
            "origin": training.origin,
            "unused_hparams": sorted(training.unused),
            **facts_of(training.source),
        }
        smallest = min(len(parts["in"]) for parts in training.data.splits)
        on_gpu = training.device.type == "cuda"
        return {
            **{name: total / count for name, (total, count) in self.progress.losses.items()},
            **scores,
            "step": step,
            "epoch": step * training.hparams["batch_size"] / smallest,
            "mem_gb": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else 0.0,
            "args": training.args.to_dict(),
            "hparams": dict(for_checkout(training.hparams)),
        }

    def _publish(self) -> None:
        """Write the latest record, and its model files while the weights are still that step's."""
        record = self.progress.record
        if record is None:
            return
        if record["step"] == self.progress.steps_done - 1:
            if record["step"] == self.progress.best_step:
                self._save_model(self.folder.selected_model.name)
            if self.training.args.save_model_every_checkpoint:
                self._save_model(f"model_step{record['step']}.pkl")
        path = self.folder.results
        try:
            lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        except OSError as error:
            raise write_error(path, error) from error
        # After a crash the record may be there already, or some before it may have been lost.
        earlier = [line for line in lines if not records.is_of_step(line, record["step"])]
        write_text(path, "".join([*(f"{line}\n" for line in earlier), records.to_line(record)]))

    def _save_model(self, name: str) -> None:
        training, record = self.training, self.progress.record
        if record and not training.args.skip_model_save:
            contents = checkpoints.model_file(training.algorithm, training.source, record)
            checkpoints.save(self.folder.path / name, contents)

    def _save_resume_point(self) -> None:
        contents = {
            records.KEY: {"format": checkpoints.FORMAT},
            "setting": self._setting(),
            "progress": asdict(self.progress),
            "algorithm": state.capture(self.training.algorithm),
            "random": state.random_state(),
        }
        checkpoints.save(self.folder.resume_point, contents)

    def _setting(self) -> dict[str, Any]:
        training = self.training
        data = {
            "the data": training.data.fingerprint,
            "the data's content": training.source.content,
        }
        return {**training.hparams, **data}

    def _resume(self) -> None:
        saved, now = checkpoints.load(self.folder.resume_point), self._setting()
        if changed := [k for k, value in saved["setting"].items() if now.get(k, value) != value]:
            changes = (f"{k} changed from {saved['setting'][k]} to {now[k]}" for k in changed)
            raise UserError(
                f"Cannot resume {self.folder.path}: {', '.join(changes)} since it began. "
                "Undo the change, or move that folder away to start again."
            )
        state.restore(self.training.algorithm, saved["algorithm"])
        state.set_random_state(saved["random"])
        self.progress = Progress(**saved["progress"])
        if self.group.is_main:
            self._publish()
            if self.progress.record:
                warn_of_other_code(self.folder, self.progress.record, self.training.origin)
            print(f"Resuming after {self.progress.steps_done} steps.")

    def _abandon_evaluation_if_asked(self) -> None:
        if self.stop_requested():
            raise StoppedError

    def _stop(self) -> None:
        self._read_losses()
        if self.group.is_main:
            self._save_resume_point()
        self.group.anyone(True)  # torchrun ends all processes once one has exited.
        raise StoppedError
