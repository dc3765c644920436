"""Training into a job's folder, from which it resumes exactly after a kill at any moment."""

import copy
import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from domainbed_icrm import records
from domainbed_icrm.catalogue import registry
from domainbed_icrm.errors import UserError
from domainbed_icrm.files import write_error, write_text
from domainbed_icrm.jobs.folder import JobFolder
from domainbed_icrm.jobs.same_job import warn_of_other_code
from domainbed_icrm.methods import state
from domainbed_icrm.records import Record
from domainbed_icrm.settings import Hparams
from domainbed_icrm.train import checkpoints
from domainbed_icrm.train.loop import Progress
from domainbed_icrm.train.recording import summary
from domainbed_icrm.train.training import Training

#: A larger resume point is kept only on request: a sweep has thousands.
SMALL_BYTES = 2**26

Files = dict[Path, dict[str, Any]]


class FolderStore:
    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder
        #: The checkpoint that is being written, and what to do once it is.
        self._writing: tuple[Future[None], Callable[[], None]] | None = None

    def began_with(self) -> Hparams:
        """The hyperparameters of the resume point, if there is one."""
        return self._resume_point().get("setting", {})

    def begin(self, training: Training) -> Progress:
        # Read again: another launch may have trained on until this one claimed the folder.
        if not (saved := self._resume_point()):
            return Progress()
        now = _setting(training)
        if changed := [k for k, value in saved["setting"].items() if now.get(k, value) != value]:
            changes = (f"{k} changed from {saved['setting'][k]} to {now[k]}" for k in changed)
            raise UserError(
                f"Cannot resume {self.folder.path}: {', '.join(changes)} since it began. "
                "Undo the change, or move that folder away to start again."
            )
        state.restore(training.algorithm, saved["algorithm"])
        state.set_random_state(saved["random"])
        progress = Progress(**saved["progress"])
        if training.group.is_main:
            if progress.record:
                weights = checkpoints.on_cpu(training.algorithm.state_dict())
                self._write(self._models(training, progress, weights), progress.record)
                warn_of_other_code(self.folder, progress.record, training.origin)
            print(f"Resuming after {progress.steps_done} steps.")
        return progress

    def save_checkpoint(self, training: Training, progress: Progress, seconds_left: float) -> None:
        """Copies what it needs, and leaves the writing to a thread."""
        self.settle(wait=True)
        record, point = progress.record, _resume_point_of(training, progress)
        assert record
        # The resume point goes first: from it alone, the rest can be written again after a crash.
        files = {self.folder.resume_point: point}
        files |= self._models(training, progress, point["algorithm"]["weights"])
        left = f"  {tqdm.format_interval(seconds_left)} left" if seconds_left else ""
        hook = registry.plugins().hook.domainbed_checkpoint

        def announce() -> None:
            tqdm.write(f"step {record['step']}/{training.n_steps - 1}  {summary(record)}{left}")
            with state.leaving_no_trace():
                hook(job_dir=self.folder.path, record=record, algorithm=training.algorithm)

        writer = ThreadPoolExecutor(1)
        self._writing = writer.submit(self._write, files, record), announce
        writer.shutdown(wait=False)
        # A hook that takes the algorithm must meet this step's weights.
        if any("algorithm" in plugin.argnames for plugin in hook.get_hookimpls()):
            self.settle(wait=True)

    def settle(self, wait: bool) -> None:
        if self._writing and (wait or self._writing[0].done()):
            (written, announce), self._writing = self._writing, None
            written.result()
            announce()

    def save_pause(self, training: Training, progress: Progress) -> None:
        self.settle(wait=True)
        checkpoints.save(self.folder.resume_point, _resume_point_of(training, progress))

    def save_end(self, training: Training, progress: Progress) -> None:
        assert progress.record
        if not training.args.skip_model_save:
            contents = checkpoints.model_file(training.algorithm, training.source, progress.record)
            checkpoints.save(self.folder.last_model, checkpoints.on_cpu(contents))
        write_text(self.folder.done, "done")
        point, keep = self.folder.resume_point, training.settings.keep_optimizer
        with suppress(FileNotFoundError):  # Another launch may have tidied up.
            if keep is None:
                keep = not training.args.skip_model_save and point.stat().st_size <= SMALL_BYTES
            if keep and training.settings.lr_schedule == "constant":
                point.replace(self.folder.end_point)
        point.unlink(missing_ok=True)

    def _resume_point(self) -> dict[str, Any]:
        path = self.folder.resume_point
        return checkpoints.load(path) if path.exists() else {}

    def _models(self, training: Training, progress: Progress, weights: object) -> Files:
        """The latest record's model files, while the weights are still that step's."""
        record, args = progress.record, training.args
        if not record or record["step"] != progress.steps_done - 1 or args.skip_model_save:
            return {}
        paths = [self.folder.selected_model] * (record["step"] == progress.best_step)
        if args.save_model_every_checkpoint:
            paths.append(self.folder.path / f"model_step{record['step']}.pkl")
        contents = checkpoints.model_file(training.algorithm, training.source, record)
        return dict.fromkeys(paths, contents | {"model_dict": weights})

    def _write(self, files: Files, record: Record) -> None:
        for path, contents in files.items():
            checkpoints.save(path, contents)
        path = self.folder.results
        try:
            lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        except OSError as error:
            raise write_error(path, error) from error
        if lines and not _is_whole(lines[-1]):  # DomainBed's reader would stop at it.
            lines.pop()
        # After a crash the record may be there already, or some before it may have been lost.
        earlier = [line for line in lines if not records.is_of_step(line, record["step"])]
        write_text(path, "".join([*(f"{line}\n" for line in earlier), records.to_line(record)]))


def _is_whole(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except ValueError:
        return False


def _resume_point_of(training: Training, progress: Progress) -> dict[str, Any]:
    """It shares nothing that later steps change."""
    return {
        records.KEY: {"format": checkpoints.FORMAT},
        "setting": copy.deepcopy(_setting(training)),
        "progress": asdict(progress),
        "algorithm": checkpoints.on_cpu(state.capture(training.algorithm)),
        "random": state.random_state(),
    }


def _setting(training: Training) -> dict[str, Any]:
    data = {"the data": training.data.fingerprint, "the data's content": training.source.content}
    data["the image files"] = training.source.files
    return {**training.hparams, **data, "the test environments": training.data.indices("test")}
