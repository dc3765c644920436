"""Training without a folder: the records and the chosen weights stay in memory."""

import copy
from typing import Any

from domainbed_icrm.records import Record
from domainbed_icrm.train import checkpoints
from domainbed_icrm.train.loop import Progress
from domainbed_icrm.train.training import Training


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
            self.models["selected"] = copy.deepcopy(self._model(training))

    def settle(self, wait: bool) -> None:
        """Nothing is written."""

    def save_pause(self, training: Training, progress: Progress) -> None:
        """There is nowhere to resume from."""

    def save_end(self, training: Training, progress: Progress) -> None:
        self.models["last"] = self._model(training)

    def _model(self, training: Training) -> dict[str, Any]:
        return checkpoints.model_file(training.algorithm, training.source, self.records[-1])
