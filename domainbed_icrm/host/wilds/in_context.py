"""An in-context method as one of WILDS's algorithms. It imports from WILDS's `examples/`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm import registry
from domainbed_icrm.core.predictor import Blockwise, Predictor, Shape
from domainbed_icrm.core.task import Classification, Regression, Task
from domainbed_icrm.data.batch import Batch
from domainbed_icrm.data.environment import ArrayEnvironment, Split
from domainbed_icrm.entries import BackboneEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.eval_context import Evaluator
from domainbed_icrm.hooks import hookimpl
from domainbed_icrm.host.wilds.compat import import_wilds
from domainbed_icrm.methods.base import Method
from domainbed_icrm.networks.layers import Backbone
from domainbed_icrm.settings import Hparams

SingleModelAlgorithm: Any = import_module("algorithms.single_model_algorithm").SingleModelAlgorithm
LOADERS = import_wilds("common.data_loaders")


class Scored(NamedTuple):
    """In the place of a batch's inputs."""

    logits: Tensor


class InContext(SingleModelAlgorithm):
    def __init__(self, config: Any, datasets: Any, grouper: Any) -> None:
        train = datasets["train"]["dataset"]
        if train.y_size != 1 or not isinstance(train.y_array, Tensor):
            raise UserError(f"{config.algorithm} needs a dataset with one target for each example.")
        fields = context_fields(train, config.groupby_fields or [])
        groups = import_wilds("common.grouper").CombinatorialGrouper(train.dataset, fields)
        n_groups = len(groups.metadata_to_group(train.metadata_array).unique())
        entry = registry.algorithm(config.algorithm)
        pooled = registry.find("feed", entry.sampling).load().pooled
        if len(train) < config.batch_size:
            raise UserError(f"There are only {len(train)} training examples. Lower --batch_size.")
        batches = LOADERS.get_train_loader(
            "standard" if pooled else "group",
            train,
            config.batch_size,
            uniform_over_groups=not pooled and config.uniform_over_groups,
            grouper=groups,
            distinct_groups=config.n_groups_per_batch <= n_groups,
            n_groups_per_batch=config.n_groups_per_batch,
            **config.loader_kwargs,
        )
        task: Task = Classification.of(range(train.n_classes or 0))
        if not train.is_classification:
            task = Regression().fitted(train.y_array.numpy())
        if task.name not in entry.load().tasks:
            raise UserError(f"{config.algorithm} needs classes, and this data has {task}.")
        method = _method(config, entry.load(), task.n_outputs, n_groups)
        method.task = task
        n_steps = math.ceil(len(batches) / config.gradient_accumulation_steps) * config.n_epochs
        loss = import_module("losses").initialize_loss(config.loss_function, config)
        metric = import_module("configs.supported").algo_log_metrics[config.algo_log_metric]
        super().__init__(config, method, grouper, loss, metric, n_steps)
        self.config, self.groups, self.pooled = config, groups, pooled
        for name, split in datasets.items():
            view = SplitView(self, split["dataset"], batches if name == "train" else None, fields)
            split.update(dataset=view, loader=view)

    def process_batch(self, batch: Any, unlabeled_batch: None = None) -> dict[str, Any]:
        x, y, metadata = batch
        results = {"g": self.grouper.metadata_to_group(metadata), "y_true": y}
        results = {key: value.to(self.device) for key, value in results.items()}
        if isinstance(x, Scored):
            return results | {"metadata": metadata, "y_pred": x.logits.to(self.device)}
        targets = results["y_true"].flatten()
        whole = Batch(x.to(self.device), targets, (len(y),), self.pooled)
        losses, logits = [], []
        for part in self.model.passes(whole.cut(self.config.icrm_hparams["batch_size"])):
            loss, seen = _loss_and_logits(self.model, part)
            losses.append(loss * len(part.y) / len(y))
            logits.append((part.y, self.model.task.in_units(seen)))
        # Passes may reorder the examples, and the log needs each beside its own label.
        labels, y_pred = (torch.cat(parts) for parts in zip(*logits, strict=True))
        back = torch.empty_like(labels, dtype=torch.int64)
        back[targets.argsort(stable=True)] = labels.argsort(stable=True)
        return results | {"metadata": metadata, "y_pred": y_pred[back], "own_loss": sum(losses)}

    def update(self, *args: Any, **named: Any) -> dict[str, Any]:
        self.model.start_step()
        return super().update(*args, **named)

    def objective(self, results: dict[str, Any]) -> Tensor:
        if "own_loss" in results:
            return results.pop("own_loss")
        return self.loss.compute(results["y_pred"], results["y_true"], return_dict=False)

    @torch.no_grad()
    def score(self, subset: Any) -> Tensor:
        """The logits of a whole split, by the evaluator that every other command uses."""
        config = self.config
        batches = LOADERS.get_eval_loader(
            "standard", subset, config.batch_size, **config.loader_kwargs
        )
        encoded = torch.cat([self.model.encode(x.to(self.device)).cpu() for x, _, _ in batches])
        groups = self.groups.metadata_to_group(subset.metadata_array).numpy()
        order = np.argsort(groups, kind="stable")
        members = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
        # The evaluator is given no labels, so no context can depend on them.
        inputs = {str(groups[rows[0]]): encoded[rows].numpy() for rows in members}
        environments = [ArrayEnvironment(g, "test", x, np.zeros(len(x))) for g, x in inputs.items()]
        evaluator = Evaluator(Encoded(self.model, encoded.shape[1:]), config.seed)
        splits = [Split.whole(env) for env in environments]
        scores = evaluator.score_all(splits, [config.context_size], keep_logits=True)
        logits = np.concatenate([score.logits[0] for score in scores])  # type: ignore[index]
        return torch.from_numpy(logits[np.argsort(order)])


class SplitView:
    """Stands in for a split's loader and dataset: WILDS scores batch by batch, in file order."""

    def __init__(self, algorithm: InContext, subset: Any, training: Any, fields: list[str]) -> None:
        self.algorithm, self.subset = algorithm, subset
        self.training, self.fields = training, fields

    def __getattr__(self, name: str) -> Any:
        return getattr(self.subset, name)

    def __len__(self) -> int:
        size = self.algorithm.config.batch_size
        return len(self.training) if self.algorithm.training else math.ceil(len(self.subset) / size)

    def __iter__(self) -> Iterator[Any]:
        if self.algorithm.training:
            return iter(self.training)
        whole = (self.algorithm.score(self.subset), self.subset.y_array, self.subset.metadata_array)
        batches = zip(
            *(part.split(self.algorithm.config.batch_size) for part in whole), strict=True
        )
        return ((Scored(logits), y, metadata) for logits, y, metadata in batches)

    def eval(self, *args: Any, **named: Any) -> tuple[dict[str, Any], str]:
        results, text = self.subset.eval(*args, **named)
        size, source = self.algorithm.config.context_size, " and ".join(self.fields)
        if self.algorithm.training:
            line = "Context: every size that training has."
        elif self.algorithm.model.uses_context:
            line = (
                f"Context size {size}: unlabeled examples of this split with the query's {source}."
            )
        else:
            line, size = "Context size 0: the method takes none.", 0
        size = math.nan if self.algorithm.training else size
        return results | {"context_size": size}, f"{line}\n{text}"


class Encoded(Predictor):
    """A method, for inputs that it has encoded already."""

    def __init__(self, method: Method, shape: Shape) -> None:
        super().__init__(shape, method.hparams)
        self.method = method
        self.uses_context, self.max_context = method.uses_context, method.max_context
        self.stateless, self.task = method.stateless, method.task

    def answer(self, queries: Tensor, context: Tensor, sizes: Sequence[int]) -> Tensor:
        return self.method.answer(queries, context, sizes)

    def blockwise(self) -> Blockwise | None:
        own = self.method.blockwise()
        return own and replace(own, encode=self.encode)


def context_fields(train: Any, fields: Sequence[str]) -> list[str]:
    """The `--groupby_fields` that do not give the label away, as `y` would."""

    def decides_the_label(field: str) -> bool:
        values = train.metadata_array[:, train.metadata_fields.index(field)]
        pairs = torch.stack([values, train.y_array.flatten()], 1)
        return len(pairs.unique(dim=0)) == len(values.unique())

    if not (kept := [field for field in fields if not decides_the_label(field)]):
        raise UserError(
            "Context comes from the query's group, so --groupby_fields needs a field that does "
            f"not give the label away. The dataset has {', '.join(train.metadata_fields)}."
        )
    return kept


def _method(config: Any, kind: type[Method], n_classes: int, n_groups: int) -> Method:
    example, hparams = config.icrm_example, config.icrm_hparams
    if registry.is_marked(config.model):
        return kind(tuple(example.shape), n_classes, n_groups, hparams)

    def featurizer(input_shape: Shape, hparams: Hparams) -> Backbone:
        network, _ = import_module("models.initializer").initialize_model(config, n_classes, True)
        takes_tokens = not example.is_floating_point()
        return Backbone(network, network.d_out, hparams, takes_tokens=takes_tokens)

    class Plugin:
        @hookimpl
        def domainbed_backbones(self) -> list[BackboneEntry]:
            return [BackboneEntry("wilds", featurizer)]

    registry.plugins().register(Plugin())
    return kind(tuple(example.shape), n_classes, n_groups, hparams | {"backbone": "wilds"})


def _loss_and_logits(method: Method, batch: Batch) -> tuple[Tensor, Tensor]:
    """The method's own loss, and the logits that it was taken of."""
    seen: list[Tensor] = []

    def recording(part: Batch) -> Tensor:
        seen.append(type(method).logits(method, part))
        return seen[-1]

    with patch.object(method, "logits", recording):
        loss = method.loss(batch)
    with torch.no_grad():
        logits = seen[0] if seen and len(seen[0]) == len(batch.y) else method.logits(batch)
    return loss if isinstance(loss, Tensor) else loss["loss"], logits.detach()
