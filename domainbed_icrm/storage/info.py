"""What a trained model knows beside its weights."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from domainbed_icrm import registry
from domainbed_icrm.core.records import Record
from domainbed_icrm.core.task import Task
from domainbed_icrm.data.leaks import Seen
from domainbed_icrm.data.ranges import Ranges
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.domains import Domains
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.settings import Hparams

if TYPE_CHECKING:
    from domainbed_icrm.core.calibration import Calibration
    from domainbed_icrm.data.preprocessing import Preprocessing


@dataclass
class ModelInfo:
    """All that it takes to use a trained algorithm without its dataset."""

    #: The job's arguments, under the names of DomainBed's train script.
    args: dict[str, Any]
    hparams: Hparams
    input_shape: tuple[int, ...]
    n_domains: int
    task: Task
    class_names: list[str]
    #: The record of its checkpoint; None for a model that the host saved.
    record: Record | None = None
    #: Whose the algorithm is: this package's, or a class that was given in Python.
    built_in: bool = True
    unregistered: bool = False
    integer_inputs: bool = False
    #: What turns raw data into inputs, as it was fitted in training.
    readers: list[Reader] = field(default_factory=list)
    preprocessing: "Preprocessing | None" = None
    #: For a table: the columns that it reads, in order, and those of the domain and the order.
    feature_names: list[str] | None = None
    headings: dict[str, list[str]] = field(default_factory=dict)
    ranges: Ranges | None = None
    #: Hashes of the examples that it was trained or chosen on.
    seen: Seen | None = None
    calibration: "Calibration | None" = None

    @staticmethod
    def of(entry: AlgorithmEntry, task: Task, data: Domains, record: Record) -> "ModelInfo":
        dataset = data.dataset
        return ModelInfo(
            args=record["args"],
            hparams=registry.for_plugins(dict(record["hparams"])),
            input_shape=tuple(dataset.input_shape),
            n_domains=len(data.parts("train", "in")),
            task=task,
            class_names=dataset.class_names,
            record=record,
            built_in=registry.is_built_in("algorithm", entry.base or entry.name),
            unregistered=isinstance(entry, registry.Unregistered),
            integer_inputs=data.has_integer_inputs,
            readers=[reader.to_store() for reader in dataset.readers],
            preprocessing=dataset.preprocessing,
            feature_names=dataset.feature_names,
            headings=dict(dataset.headings),
            ranges=data.ranges,
            seen=data.seen,
        )
