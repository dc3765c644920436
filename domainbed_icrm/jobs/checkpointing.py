"""The callback that keeps a job's records, models and resume point in its folder."""

import copy
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from domainbed_icrm import notices, registry
from domainbed_icrm.core import records
from domainbed_icrm.core.records import Record
from domainbed_icrm.errors import UserError
from domainbed_icrm.jobs import trackers
from domainbed_icrm.jobs.args import JobArgs
from domainbed_icrm.jobs.folder import JobFolder, add_record
from domainbed_icrm.jobs.provenance import provenance_of
from domainbed_icrm.jobs.same_job import warn_of_other_code
from domainbed_icrm.runtime import state
from domainbed_icrm.runtime.files import write_text
from domainbed_icrm.runtime.process import StopSignal
from domainbed_icrm.storage import checkpoints
from domainbed_icrm.storage.info import ModelInfo
from domainbed_icrm.storage.model_file import contents_of, described
from domainbed_icrm.train.loop import Callback, Progress
from domainbed_icrm.train.scoring import summary
from domainbed_icrm.train.training import Training

#: A larger resume point is kept only on request: a sweep has thousands.
SMALL_BYTES = 2**26

Files = dict[Path, dict[str, Any]]


class SaveToFolder(Callback):
    """Call `finish_writing` however the loop ends."""

    def __init__(
        self, training: Training, folder: JobFolder, args: JobArgs, stop: StopSignal | None
    ) -> None:
        self.training, self.folder, self.args, self.stop = training, folder, args, stop
        self.provenance = provenance_of(training)
        #: The checkpoint that is being written, and what to do once it is.
        self._writing: tuple[Future[None], Callable[[], None]] | None = None

    def on_train_begin(self) -> Progress:
        # Read again: another launch may have trained on until this one claimed the folder.
        if not self.folder.resume_point.exists():
            return Progress()
        saved, training = checkpoints.load(self.folder.resume_point), self.training
        self._refuse_changes(saved["setting"])
        state.restore(training.algorithm, saved["algorithm"])
        known = saved["progress"].keys() & {field.name for field in fields(Progress)}
        progress = Progress(**{name: saved["progress"][name] for name in known})
        if training.group.is_main:
            if progress.record:
                weights = checkpoints.on_cpu(training.algorithm.state_dict())
                self._write(self._models(progress, weights), progress.record)
                warn_of_other_code(self.folder, progress.record, training)
            notices.status(f"Resuming after {progress.steps_done} steps.")
        state.set_random_state(saved["random"])
        return progress

    def on_step_begin(self) -> None:
        if self._writing and self._writing[0].done():
            self.finish_writing()

    def on_checkpoint(self, progress: Progress, seconds_left: float) -> None:
        """Copies what it needs, and leaves the writing to a thread."""
        self.finish_writing()
        training, record = self.training, progress.record
        assert record
        record[records.KEY] |= self.provenance
        # The resume point goes first: from it alone, the rest can be written again after a crash.
        point = self._resume_point(progress)
        files = {self.folder.resume_point: point}
        files |= self._models(progress, point["algorithm"]["weights"])
        left = f"  {tqdm.format_interval(seconds_left)} left" if seconds_left else ""
        hook = registry.plugins().hook.domainbed_checkpoint

        def announce() -> None:
            notices.status(f"step {record['step']}/{training.n_steps - 1}  {summary(record)}{left}")
            with state.preserve_state():
                hook(job_dir=self.folder.path, record=record, algorithm=training.algorithm)
                trackers.log(self.folder.path, record)

        writer = ThreadPoolExecutor(1)
        self._writing = writer.submit(self._write, files, record), announce
        writer.shutdown(wait=False)
        # A hook that takes the algorithm must meet this step's weights.
        if any("algorithm" in plugin.argnames for plugin in hook.get_hookimpls()):
            self.finish_writing()

    def should_stop(self) -> bool:
        return bool(self.stop and self.stop.received())

    def on_stop(self, progress: Progress) -> None:
        self.finish_writing()
        checkpoints.save(self.folder.resume_point, self._resume_point(progress))

    def on_train_end(self, progress: Progress) -> None:
        self.finish_writing()
        assert progress.record
        settings, saves_model = self.training.settings, not self.args.skip_model_save
        if saves_model:
            weights = checkpoints.on_cpu(self.training.algorithm.state_dict())
            checkpoints.save(self.folder.last_model, self._model(progress.record, weights))
        write_text(self.folder.done, "done")
        point, keep = self.folder.resume_point, settings.keep_optimizer
        with suppress(FileNotFoundError):  # Another launch may have tidied up.
            if keep is None:
                keep = saves_model and point.stat().st_size <= SMALL_BYTES
            if keep and settings.lr_schedule == "constant":
                point.replace(self.folder.end_point)
        point.unlink(missing_ok=True)

    def finish_writing(self) -> None:
        """Waits for the latest checkpoint to be written, or raises its error."""
        if self._writing:
            (written, announce), self._writing = self._writing, None
            written.result()
            announce()

    def _setting(self) -> dict[str, Any]:
        """All that must be the same when the job resumes."""
        data = self.training.original
        return {
            **copy.deepcopy(self.training.hparams),
            "the data": data.fingerprint,
            "the data's content": data.content,
            "the image files": data.files,
            "the test environments": data.indices("test"),
        }

    def _refuse_changes(self, then: dict[str, Any]) -> None:
        now = self._setting()
        if changed := [key for key in then if now.get(key, then[key]) != then[key]]:
            changes = (f"{key} changed from {then[key]} to {now[key]}" for key in changed)
            raise UserError(
                f"Cannot resume {self.folder.path}: {', '.join(changes)} since it began. "
                "Undo the change, or move that folder away to start again."
            )

    def _resume_point(self, progress: Progress) -> dict[str, Any]:
        """It shares nothing that later steps change."""
        readers = described(self.training.original.dataset.readers)
        return {
            records.KEY: {"format": checkpoints.FORMAT, "readers": readers},
            "setting": self._setting(),
            "seed": self.training.seed,
            "progress": asdict(progress),
            "algorithm": checkpoints.on_cpu(state.capture(self.training.algorithm)),
            "random": state.random_state(),
        }

    def _model(self, record: Record, weights: Any) -> dict[str, Any]:
        training = self.training
        info = ModelInfo.of(training.entry, training.method.task, training.original, record)
        return contents_of(info, weights)

    def _models(self, progress: Progress, weights: Any) -> Files:
        """The latest record's model files, while the weights are still that step's."""
        record, paths = progress.record, []
        if not record or record["step"] != progress.steps_done - 1 or self.args.skip_model_save:
            return {}
        if record["step"] == progress.best_step:
            paths.append(self.folder.selected_model)
        if self.args.save_model_every_checkpoint:
            paths.append(self.folder.path / f"model_step{record['step']}.pkl")
        return dict.fromkeys(paths, self._model(record, weights))

    def _write(self, files: Files, record: Record) -> None:
        for path, contents in files.items():
            checkpoints.save(path, contents)
        # After a crash the record may be there already.
        add_record(self.folder.results, record, partial(records.is_of_step, step=record["step"]))
