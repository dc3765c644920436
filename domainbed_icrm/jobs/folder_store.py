"""Training into a job's folder, from which it resumes exactly after a kill at any moment."""

from dataclasses import asdict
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


class FolderStore:
    def __init__(self, folder: JobFolder) -> None:
        self.folder = folder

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
                self._publish(training, progress, progress.record)
                warn_of_other_code(self.folder, progress.record, training.origin)
            print(f"Resuming after {progress.steps_done} steps.")
        return progress

    def save_checkpoint(self, training: Training, progress: Progress, seconds_left: float) -> None:
        record = progress.record
        assert record
        # The resume point goes first: from it alone, `_publish` can be done again after a crash.
        self.save_pause(training, progress)
        self._publish(training, progress, record)
        left = f"  {tqdm.format_interval(seconds_left)} left" if seconds_left else ""
        tqdm.write(f"step {record['step']}/{training.n_steps - 1}  {summary(record)}{left}")
        with state.leaving_no_trace():
            registry.plugins().hook.domainbed_checkpoint(
                job_dir=self.folder.path, record=record, algorithm=training.algorithm
            )

    def save_pause(self, training: Training, progress: Progress) -> None:
        contents = {
            records.KEY: {"format": checkpoints.FORMAT},
            "setting": _setting(training),
            "progress": asdict(progress),
            "algorithm": state.capture(training.algorithm),
            "random": state.random_state(),
        }
        checkpoints.save(self.folder.resume_point, contents)

    def save_end(self, training: Training, progress: Progress) -> None:
        assert progress.record
        self._save_model(training, progress.record, self.folder.last_model.name)
        write_text(self.folder.done, "done")
        self.folder.resume_point.unlink(missing_ok=True)

    def _resume_point(self) -> dict[str, Any]:
        path = self.folder.resume_point
        return checkpoints.load(path) if path.exists() else {}

    def _publish(self, training: Training, progress: Progress, record: Record) -> None:
        """Write the latest record, and its model files while the weights are still that step's."""
        if record["step"] == progress.steps_done - 1:
            if record["step"] == progress.best_step:
                self._save_model(training, record, self.folder.selected_model.name)
            if training.args.save_model_every_checkpoint:
                self._save_model(training, record, f"model_step{record['step']}.pkl")
        path = self.folder.results
        try:
            lines = path.read_text(errors="replace").splitlines() if path.exists() else []
        except OSError as error:
            raise write_error(path, error) from error
        # After a crash the record may be there already, or some before it may have been lost.
        earlier = [line for line in lines if not records.is_of_step(line, record["step"])]
        write_text(path, "".join([*(f"{line}\n" for line in earlier), records.to_line(record)]))

    def _save_model(self, training: Training, record: Record, name: str) -> None:
        if not training.args.skip_model_save:
            contents = checkpoints.model_file(training.algorithm, training.source, record)
            checkpoints.save(self.folder.path / name, contents)


def _setting(training: Training) -> dict[str, Any]:
    data = {"the data": training.data.fingerprint, "the data's content": training.source.content}
    return {**training.hparams, **data}
