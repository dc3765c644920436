"""A model as one graph, from raw numbers to outputs, for torch.export or ONNX."""

import io
import json
import logging
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from domainbed_icrm import notices
from domainbed_icrm.core.predictor import NO_LABELS, Predictor
from domainbed_icrm.core.task import Regression
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.errors import UserError, import_extra
from domainbed_icrm.models.adaptation import Adaptation
from domainbed_icrm.models.trained import TrainedModel
from domainbed_icrm.reading.columns import Columns
from domainbed_icrm.runtime.files import atomic_write
from domainbed_icrm.runtime.state import UNGUARDED, copy_module, preserve_state

FORMAT = 2
INPUTS = ["x", "context", "context_labels"]
aten = torch.ops.aten
#: The key of the description, in the file's metadata.
KEY = "icrm.json"
#: The graph may differ from the model by this share of the largest output.
TOLERANCE = 2e-3
#: The graph is held to the model on so many rows of a table, or so many signals or images.
PROBED_ROWS, PROBED_ARRAYS = 256, 16


class Graph(nn.Module):
    def __init__(self, method: Predictor, readers: list[Reader], name: str) -> None:
        super().__init__()
        steps, answer = [reader.traceable() for reader in readers], method.traceable()
        if None in steps or method.takes_integers:
            raise UserError("Only a model of numbers can be exported, and this one takes texts.")
        if not answer:
            raise UserError(
                f"{name} cannot be exported: it adapts by steps, reads labels or has no graph for "
                "a context of any length. Use `save` and `load`."
            )
        self.method, self.answer = method, answer
        self.steps: list[Callable[[Tensor], Tensor]] = [step for step in steps if step]
        self.encoders = nn.ModuleList(step for step in steps if isinstance(step, nn.Module))

    def forward(self, x: Tensor, context: Tensor, context_labels: Tensor | None = None) -> Tensor:
        # A graph cannot branch on an empty input, so each gets a last row that counts for nothing.
        count, spare = (
            x.new_full((), context.shape[0], dtype=torch.int64),
            x.new_zeros(1, *x.shape[1:]),
        )
        inputs, context = (self.read(torch.cat([rows, spare])) for rows in (x, context))
        places, labels = torch.arange(context.shape[0]), []
        if context_labels is not None:
            labels = [self.method.task.scaled(nn.functional.pad(context_labels, (0, 1)))]
        if self.method.has_outliers:
            rule = self.method.outlier_rule
            distances = rule.distances(context).masked_fill(places >= count, torch.inf)
            is_kept = (distances <= rule.limit(distances, count)) & (places < count)
            order = torch.where(is_kept, places, places + places.shape[0]).argsort()
            context, labels, count = context[order], [own[order] for own in labels], is_kept.sum()
        context = context * (places < count).view(-1, *[1] * (context.ndim - 1))
        return self.method.task.in_units(self.answer(inputs, context, count, *labels))[:-1]

    def read(self, x: Tensor) -> Tensor:
        for step in self.steps:
            x = step(x)
        return x


def export(
    model: TrainedModel | Adaptation, path: str | PathLike[str], labels: bool = False
) -> dict[str, Any]:
    """Writes .onnx or .pt2, with the inputs `x` and `context`. Gives the file's description.

    With `labels`, it also takes `context_labels`: classes' places or targets, and NaN for none.
    The graph is first held to the model, so that no wrong one is written.
    """
    path = Path(path).expanduser()
    trained = model.model if isinstance(model, Adaptation) else model
    if not isinstance(trained, TrainedModel):
        raise UserError("model must come from `fit` or `load`, or be an adaptation of such a one.")
    if path.suffix not in (".onnx", ".pt2"):
        raise UserError(f"The name must end in .onnx or .pt2, and {path.name!r} does not.")
    if torch.__version__ < "2.8":
        raise UserError(f"`export` needs torch 2.8 or later, and this is {torch.__version__}.")
    for module in ("onnxscript", "onnxruntime") if path.suffix == ".onnx" else ():
        import_extra(module, "onnx")
    name = model.name if isinstance(model, Adaptation) else trained.args["algorithm"]
    with preserve_state(), torch.no_grad(), _quietly(), notices.held():
        method = copy_module(trained.method).cpu().float().eval().requires_grad_(False)
        method = model.episodic(method) if isinstance(model, Adaptation) else method
        graph = Graph(method, trained.readers, name).eval()
        rows, inputs = _probe(trained, graph)
        about = _description(trained, name, rows) | {"labels": labels}
        shown = [_probed_labels(method, len(rows))] if labels else []
        contents, run = _traced(graph, rows, shown, json.dumps(about), path.suffix, name)
        for count, size in ((len(rows) - 1, 0), (1, 1), (3, min(12, method.max_context or 12))):
            last = slice(len(rows) - size, None)
            expected = method.predict(inputs[:count], inputs[last], *(own[last] for own in shown))
            found = run(rows[:count], rows[last], *(own[last] for own in shown))
            unit = method.task.std if isinstance(method.task, Regression) else 1
            allowed = TOLERANCE * unit * max(float(expected.abs().max()), 1e-3)
            if not found.allclose(method.task.in_units(expected), 1e-6, allowed):
                raise UserError(f"{name}'s graph differs from the model, so nothing was written.")
    with atomic_write(path) as file:
        file.write(contents)
    return about


def _traced(
    graph: Graph, rows: Tensor, labels: list[Tensor], about: str, suffix: str, name: str
) -> tuple[bytes, Callable[..., Tensor]]:
    """The file's contents, and a function that runs them."""
    inputs, size = INPUTS[: 2 + len(labels)], min(3, graph.method.max_context or 3)
    lengths = {key: {0: torch.export.Dim.AUTO} for key in inputs}
    example = rows[:5].clone(), *(own[:size].clone() for own in (rows, *labels))
    try:
        program = torch.export.export(graph, example, dynamic_shapes=lengths, strict=False)
        if suffix == ".pt2":
            torch.export.save(program, buffer := io.BytesIO(), extra_files={KEY: about})
            return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()
        program = program.run_decompositions(
            {aten.lgamma.default: _lgamma, aten.linalg_solve.default: _solve}
        )
        names: Any = {"input_names": inputs, "output_names": ["outputs"]}
        converted = torch.onnx.export(program, dynamo=True, verbose=False, **names)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300]
        raise UserError(f"{name} cannot be exported: {cause}") from error
    assert converted
    converted.model.metadata_props[KEY] = about
    for node in converted.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold tracebacks, with this machine's paths.
    contents = converted.model_proto.SerializeToString()
    session = import_extra("onnxruntime", "onnx").InferenceSession(contents)

    def run(*given: Tensor) -> Tensor:
        named = {key: values.numpy() for key, values in zip(inputs, given, strict=True)}
        return torch.from_numpy(session.run(None, named)[0])

    return contents, run


def _solve(matrix: Tensor, wanted: Tensor) -> Tensor:
    """ONNX has none. This is Gauss-Jordan, which needs no pivots for a positive definite matrix."""
    both, size = torch.cat([matrix, wanted], -1), matrix.shape[-1]
    for i, unit in enumerate(torch.eye(size)[..., None]):
        row = both[..., i : i + 1, :] / both[..., i : i + 1, i : i + 1]
        both = both - (both[..., i : i + 1] - unit) * row
    return both[..., size:]


def _lgamma(x: Tensor) -> Tensor:
    """ONNX has none. This is Stirling's series, at x + 4."""
    z = x + 4
    series = (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + 1 / (12 * z) - 1 / (360 * z**3)
    return series - (x * (x + 1) * (x + 2) * (x + 3)).log()


def _probe(model: TrainedModel, graph: Graph) -> tuple[Tensor, Tensor]:
    """Random rows as the graph takes them, and the inputs that the model makes of the same rows."""
    first, rng = model.readers[0] if model.readers else None, np.random.default_rng(0)
    if not isinstance(first, Columns):
        shape = (PROBED_ARRAYS, *getattr(first, "shape", model.input_shape))
        rows = torch.from_numpy(rng.random(shape, np.float32))
        return rows, graph.read(rows)
    numbers: dict[str, Any] = {}
    table = {}
    for heading, about in first.columns.items():
        if heading in first.codes:
            codes = first.codes[heading] | {None: math.nan, "no such category": math.inf}
            table[heading] = rng.choice(np.array(list(codes), object), PROBED_ROWS)
            numbers[heading] = [codes[name] for name in table[heading]]
            continue
        numbers[heading] = table[heading] = _probed_numbers(about, rng)
        if heading in first.dated:
            numbers[heading] = numbers[heading].round()
            table[heading] = pd.to_datetime(numbers[heading], unit="s")
    rows = torch.tensor(np.array(list(numbers.values()), float).T).contiguous()
    cells = first.cells(pd.DataFrame(table), "The probe")
    return rows, torch.from_numpy(first.inputs(first.values(cells, "The probe"), "The probe"))


def _probed_labels(method: Predictor, count: int) -> Tensor:
    """Every other row has one."""
    if not method.takes_labels:
        raise UserError(NO_LABELS)
    places = torch.arange(count)
    labels = method.task.in_units((places // 2 % max(2, method.task.n_outputs)).float())
    return labels.masked_fill(places % 2 == 1, torch.nan)


def _probed_numbers(about: dict[str, Any], rng: np.random.Generator) -> np.ndarray:
    """With gaps and codes, and with as few digits as measurements have, which trees split on."""
    mean, std = about.get("mean", 0), about.get("std", 1e7 if "cycles" in about else 1)
    values = (mean + std * rng.normal(size=PROBED_ROWS)).clip(
        *about.get("range", (-np.inf, np.inf))
    )
    values = values.round(rng.integers(1, 3) - math.floor(math.log10(std)))
    is_gap = rng.random(PROBED_ROWS) < 0.1
    values[is_gap] = rng.choice([math.nan, *about.get("missing", ())], is_gap.sum())
    if "cycles" not in about:
        values[-1] = mean + 1000 * std  # The last row is an outlier of the context.
    return values


def _description(model: TrainedModel, name: str, rows: Tensor) -> dict[str, Any]:
    first = model.readers[0] if model.readers else None
    about = {
        "format": FORMAT,
        "algorithm": name,
        "shape": list(rows.shape[1:]),
        "dtype": str(rows.dtype).removeprefix("torch."),
        "classes": list(getattr(model.task, "class_names", ())) or None,
        "max_context": model.method.max_context,
    }
    if isinstance(first, Columns):
        categories = {heading: _spelt(first, heading) for heading in first.categorical}
        return about | {
            "columns": list(first.columns),
            "categories": categories,
            "dates": list(first.dated),
        }
    return about | {"preprocessing": model.preprocessing and vars(model.preprocessing)}


def _spelt(reader: Columns, heading: str) -> dict[str, float]:
    """The number for each spelling of a category that training had, or that pandas gives it."""
    codes, spellings = reader.codes[heading], reader.columns[heading].get("spellings", {})
    as_floats = {f"{name}.0": code for name, code in codes.items() if name.lstrip("-").isdigit()}
    return as_floats | {text: codes[name] for text, name in spellings.items()} | codes


@contextmanager
def _quietly() -> Iterator[None]:
    """torch's exporters warn of their own insides."""
    before, token = logging.root.manager.disable, UNGUARDED.set(True)
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
        UNGUARDED.reset(token)
