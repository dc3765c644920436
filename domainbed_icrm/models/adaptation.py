"""An adapter in a user's hands."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from typing_extensions import Self

from domainbed_icrm import notices, registry
from domainbed_icrm.adapt.base import Adapter, AdapterSettings, Learnt
from domainbed_icrm.adapt.episodic import Episodic, check_task
from domainbed_icrm.core import records
from domainbed_icrm.core.calibration import Calibration, Condition
from domainbed_icrm.core.outliers import OutlierRule
from domainbed_icrm.core.predictor import (
    NO_LABELS,
    Precomputed,
    Predictor,
    Session,
    Shape,
    Stream,
    as_inputs,
    check_finite,
    check_outputs,
)
from domainbed_icrm.core.records import Search
from domainbed_icrm.core.task import Classification, Regression, Task, names_of
from domainbed_icrm.data.leaks import Seen
from domainbed_icrm.data.pictures import are_pictures, transformed
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.errors import UserError
from domainbed_icrm.foreign.hub import Transform
from domainbed_icrm.foreign.own_model import Estimator, OwnModel, OwnPredictor
from domainbed_icrm.foreign.predictors import WithoutContext
from domainbed_icrm.models.sites import Deployed, count_known
from domainbed_icrm.runtime.hashing import weights_digest
from domainbed_icrm.settings import Hparams, check_values
from domainbed_icrm.storage import migrate, model_file

#: The key of its part of a model file, and the start of its tensors' names there.
KEY = "adaptation"
#: A row that `observe` gets is judged beside so many of those before it.
JUDGED_BESIDE = 100


@dataclass
class FromSource:
    """What an adaptation has taken from the training data."""

    learnt: Learnt = field(default_factory=dict)
    search: Search | None = None
    seen: Seen | None = None
    #: The shape of what the adapter gets.
    input_shape: Shape | None = None
    #: A scikit-learn estimator has no layers, so the table's own reader gives its features.
    reader: Reader | None = None
    #: Those of the outputs of a user's model. A regression's are empty.
    class_names: list[str] | None = None


class Adaptation(Deployed):
    """What `adapt` gives. Inputs are tensors, arrays or pictures. The model never changes."""

    def __init__(
        self,
        model: Any,
        method: Predictor | None,
        adapter: str | type[Adapter],
        chosen: Hparams,
        transform: Transform | None = None,
    ) -> None:
        """`method` is that of a trained model; a user's own has none."""
        self.model, self._method, self.session = model, method, Session()
        self.own = None if method else OwnModel(model, True, transform)
        entry = registry.entry_of("adapter", adapter)
        self.name, self._class, self.chosen = entry.name, entry.load(), chosen
        self._is_registered = isinstance(adapter, str)
        if not (isinstance(self._class, type) and issubclass(self._class, Adapter)):
            raise UserError(f"method must be a name or a subclass of Adapter, not {adapter!r}.")
        if method:
            check_task(method, self._class)
            self.trained_on = model.trained_on
        check_values(chosen, self._class.settings.specs() | AdapterSettings.specs(), self.name)
        self.hparams = dict(getattr(model, "hparams", {}) if method else {}) | chosen
        self.take(FromSource())

    def take(self, source: FromSource) -> None:
        self.source, self._counts = source, (0, 0)
        self._plain: nn.Module = self.own or WithoutContext(self.model.method)
        if self._estimator:
            self._plain = Precomputed(self._estimator.n_outputs)
        self.adapter, self._distances = self._new_adapter(), torch.zeros(0)

    def draw_inputs_from(self, inputs: Tensor) -> None:
        """For an adapter that reads unlabeled training inputs as it goes."""
        self.session.source = partial(_batches, check_finite(inputs, "source"))

    def __repr__(self) -> str:
        return f"Adaptation({self.name})"

    @property
    def search(self) -> Search | None:
        """How it chose its settings on the source, if it did."""
        return self.source.search

    def reset(self) -> Self:
        """Forget all that was observed, as when the environment changes."""
        self.adapter.reset()
        self._counts, self._observed_domains = (0, 0), frozenset()
        self._distances = torch.zeros(0)
        return self

    def observe(self, x: Any, labels: Any = None) -> Self:
        """Adapt to a batch of inputs. None or NaN among `labels` marks a row without one."""
        known = self._labels_of(x, labels)
        if len(x):
            domains = self._one_domain(x, known=self._observed_domains)
            self._distances = self._show(self.adapter, x, known, "x", self._distances)
            self._counts = self._counts[0] + count_known(known), self._counts[1] + len(x)
            self._observed_domains = domains
        return self

    def _show(
        self, adapter: Adapter, x: Any, labels: Tensor | None, name: str, earlier: Tensor
    ) -> Tensor:
        """It observes x less any outliers, which are judged beside the `earlier` distances.

        Gives the latest distances.
        """
        inputs = self._read_context(x, name, self._method)
        shown = (
            [inputs] if labels is None else [inputs, self._task.scaled(labels).to(inputs.device)]
        )
        if inputs.ndim == 2 and inputs.is_floating_point():
            rule = self._method.outlier_rule if self._method else OutlierRule()
            # An estimator's own outputs come first, and say nothing of a typo.
            first = self._estimator.n_outputs if self._estimator and self.source.reader else 0
            earlier = torch.cat([earlier, rule.distances(inputs[:, first:]).cpu()])
            kept = ~rule.outliers(earlier)[-len(inputs) :]
            shown = [values[kept] for values in shown]
        if len(shown[0]):
            with self._watched():
                adapter.observe(*shown)
        return earlier[-JUDGED_BESIDE:]

    def step(self, x: Any) -> Tensor:
        """As published: adapt to a batch of a stream, and give its logits. Its rows meet."""
        inputs = check_finite(self.inputs(x, "x"), "x")
        if not len(inputs):
            raise UserError("x has no rows.")
        with self._watched():
            logits = self.adapter.step(inputs)
            self.adapter.settle(inputs)
        self._counts = self._counts[0], self._counts[1] + len(inputs)
        return self._task.in_units(logits if isinstance(x, Tensor) else logits.cpu())

    @property
    def outcomes(self) -> dict[str, int]:
        """How many "batches" it has stepped on, and of those how many were "idle" or a "reset"."""
        return dict(self.session.outcomes)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        with self.session.active(), torch.no_grad():
            yield
        if sentence := records.idle_sentence(self.session.outcomes):
            notices.warn(f"{self.name} {sentence}", about=f"{self.name} idle")

    @property
    def _lacks_context(self) -> bool:
        return not self._counts[1]

    @property
    def _observed_counts(self) -> Condition:
        return self._counts

    @property
    def _task(self) -> Task:
        """Until a user's model has met its source, it counts as a classifier."""
        if not self.own:
            return self.model.task
        names = self.source.class_names
        return Regression() if names == [] else Classification.of(names or ())

    def _targets(self, labels: Any) -> Tensor:
        from domainbed_icrm.reading.names import plain

        if not self._class.takes_labels:
            raise UserError(NO_LABELS)
        return self._task.targets(labels, plain)

    def _outputs(self, x: Any, context: Any, labels: Tensor | None) -> Tensor:
        adapter, inputs = self.adapter, self.inputs(x, "x")
        self._warn_if_far({"x": inputs})
        if context is None and self._observed_domains:
            self._one_domain(x, known=self._observed_domains)
        if context is not None:
            adapter = self._new_adapter()
            if len(context):
                self._one_domain(x, context)
                self._show(adapter, context, labels, "context", torch.zeros(0))
        return self._task.in_units(check_outputs(adapter.predict(inputs), {"x": inputs}))

    __call__ = Deployed.predict

    def stream(self, window: int | None = None, stride: int = 1) -> Stream:
        """For inputs that arrive one by one: each has the up to `window` before it as context."""
        if not (shape := self._method.input_shape if self._method else self.source.input_shape):
            raise UserError("A stream of your own model needs source=data, for its inputs' shape.")
        stream = Stream(self.predictor(torch.zeros(1, *shape)), window, stride)
        read = self.model.one_or_many if self._method else self._one_or_many
        stream.read, stream.read_labels = self.reading_for(stream, read), self._targets
        return stream

    def predictor(self, inputs: Tensor) -> Predictor:
        if self._method:
            return self.episodic(self._method)
        plain = self._plain if isinstance(self._plain, OwnModel) else OwnModel(self._plain)
        if plain is not self.own:
            plain.settle(inputs[:1], isinstance(self._task, Regression))
        predictor = OwnPredictor(plain, tuple(inputs.shape[1:]))
        predictor.task = self._task
        return self.episodic(predictor)

    def task_of(self, n_outputs: int) -> Task:
        if not self.own or self.source.class_names is not None:
            return self._task
        return Classification.of(names_of(self.own.module) or range(n_outputs))

    def episodic(self, base: Predictor) -> Episodic:
        return Episodic(base, self._class, self.hparams, self.source.learnt)

    def inputs(self, x: Any, name: str) -> Tensor:
        """Raw data, as the adapter takes it."""
        if self._method:
            found = self.model.inputs(x, name)
            self._method.check_inputs(found, name)
            return found
        assert self.own
        if self._estimator:
            from domainbed_icrm.reading.frames import as_pandas  # It takes pandas.

            x = as_pandas(x)
            features = [self.source.reader(x, name).flatten(1)] if self.source.reader else []
            logits = self._estimator.logits(x)
            return torch.cat([torch.from_numpy(logits).float(), *features], 1)
        if are_pictures(x):
            if not (transform := self.own.transform()):
                raise UserError("For pictures, give `adapt` the model's own transform.")
            x = torch.stack([transformed(p, transform) for p in x])
        found = as_inputs(x, name, self.own)
        self.own.settle(found, isinstance(self._task, Regression))
        return found

    def save(self, path: str | PathLike[str]) -> None:
        """One safetensors file, which `load` opens. It holds no model of the user's own."""
        if self._counts[1] and not self._class.saved:
            raise UserError(f"What {self.name} has observed cannot be saved. Call reset() first.")
        source, saved = self.source, self.model.contents() if self._method else {"model_dict": {}}
        tensors = {f"learnt.{name}": value for name, value in source.learnt.items()}
        tensors |= {f"observed.{name}": getattr(self.adapter, name) for name in self._class.saved}
        tensors["distances"] = self._distances
        seen = source.seen.stored() if source.seen else None
        tensors |= {"seen": seen.pop("keys")} if seen else {}
        saved["model_dict"] = saved["model_dict"] | {f"{KEY}.{k}": v for k, v in tensors.items()}
        saved[KEY] = {
            "name": self.name,
            "registered": self._is_registered,
            "settings": self.chosen,
            "search": source.search,
            "seen": seen,
            "input_shape": source.input_shape,
            "reader": model_file.described([source.reader] if source.reader else []),
            "class_names": source.class_names,
            "counts": self._counts,
            "calibration": self.calibration and asdict(self.calibration),
            "observed_domains": sorted(self._observed_domains),
            "headings": dict(self.trained_on.headings),
            "own_model": None if self._method else self._model_digest(),
        }
        model_file.write(Path(path).expanduser(), saved)

    @staticmethod
    def restored(
        saved: dict[str, Any],
        model: Any,
        method: Predictor | None,
        adapter: type[Adapter] | None,
        transform: Transform | None,
    ) -> "Adaptation":
        """From what `save` wrote, and the objects that no file holds."""
        saved = migrate.adaptation(saved)
        about = saved[KEY]
        if model is None:
            raise UserError("This file adapts a model of your own. Pass that as model=.")
        if not about["registered"] and getattr(adapter, "__name__", None) != about["name"]:
            raise UserError(f"This file's adapter is your own. Pass adapter={about['name']}.")
        found = Adaptation(model, method, adapter or about["name"], about["settings"], transform)
        if about["own_model"] and about["own_model"] != found._model_digest():
            raise UserError("model is not the one that this adaptation was made for.")

        def tensors(kind: str) -> dict[str, Tensor]:
            start, held = f"{KEY}.{kind}", saved["model_dict"]
            return {k.removeprefix(start): v for k, v in held.items() if k.startswith(start)}

        seen = about["seen"] and Seen.restored(about["seen"] | {"keys": tensors("seen")[""]})
        shape = about["input_shape"] and tuple(about["input_shape"])
        reader = next(iter(model_file.restored(about["reader"])), None)
        learnt, search, names = tensors("learnt."), about["search"], about["class_names"]
        found.take(FromSource(learnt, search, seen, shape, reader, names))
        vars(found.adapter).update(tensors("observed."))
        found._counts, found._distances = tuple(about["counts"]), tensors("distances")[""]
        found.calibration = about["calibration"] and Calibration(**about["calibration"])
        found._observed_domains = frozenset(about["observed_domains"])
        found.trained_on = replace(found.trained_on, headings=about["headings"])
        return found

    @property
    def _estimator(self) -> Estimator | None:
        """A scikit-learn estimator whose outputs come before its features, in the inputs."""
        module = self.own and self.own.module
        return module if isinstance(module, Estimator) and self._class.learns else None

    def _new_adapter(self) -> Adapter:
        return self._class(self._plain, self.hparams).load_learnt(self.source.learnt)

    def _one_or_many(self, x: Any, name: str) -> Tensor:
        reader = self.source.reader
        if not (reader.is_one(x) if reader else np.shape(x) == self.source.input_shape):
            return self.inputs(x, name)
        return self.inputs(x[None] if isinstance(x, Tensor | np.ndarray) else [x], name)[0]

    def _model_digest(self) -> str:
        assert self.own
        if isinstance(module := self.own.module, Estimator):
            return (
                f"{type(module.estimator()).__name__} of {', '.join(map(str, module.class_names))}"
            )
        return weights_digest(t.float() for t in module.state_dict().values() if torch.is_tensor(t))


def _batches(inputs: Tensor, count: int, size: int) -> Iterator[Tensor]:
    rows = torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))[:count]
    return iter(inputs[rows].split(size))
