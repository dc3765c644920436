"""A method's whole step as one CUDA graph, which Python launches with a single call.

All trial runs are undone, so whether a step is a replay depends on the step alone, and not on when
the process began. That keeps resume exact.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.data.batch import Batch
from domainbed_icrm.methods.base import Losses, Method, logged
from domainbed_icrm.runtime.devices import scaled_rates
from domainbed_icrm.runtime.state import Snapshot
from domainbed_icrm.settings import JobSettings

#: A replay may differ by this share of what the ordinary step changed, and its losses by this.
TOLERANCE, LOSS_TOLERANCE = 0.02, 1e-3
WARM_UP_STEPS = 2
#: The packages whose layers keep no state in globals or closures, which a replay would freeze.
KNOWN = ("domainbed_icrm", "torch", "torchvision", "timm")


class UncapturableError(Exception):
    """Its text completes "The step runs without a CUDA graph: ..."."""


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


@contextmanager
def record(work: Callable[[], Tensor], device: torch.device) -> Iterator[Callable[[], Tensor]]:
    """A function that repeats the work's kernels on the same tensors, until the block ends."""
    # Graphs of one stream share cuBLAS's workspace, and the first to end frees it.
    stream = torch.cuda.Stream(device)
    _warm_up(work, stream, device)
    graph, result = _capture(work, stream)

    def replay() -> Tensor:
        graph.replay()
        return result

    try:
        yield replay
    finally:
        graph.reset()


def _warm_up(work: Callable[[], Tensor], stream: torch.cuda.Stream, device: torch.device) -> None:
    stream.wait_stream(torch.cuda.current_stream(device))
    mode = torch.cuda.get_sync_debug_mode()
    # A wait for the device is an ordinary error here, but would spoil a capture.
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            for _ in range(WARM_UP_STEPS):
                work()
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.cuda.current_stream(device).wait_stream(stream)


def _capture(
    work: Callable[[], Tensor], stream: torch.cuda.Stream
) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    graph = torch.cuda.CUDAGraph()
    try:
        with _capturing(graph, stream):
            return graph, work()
    except BaseException:
        graph.reset()
        # Some versions of torch refuse to draw random numbers until a capture has ended well.
        empty = torch.cuda.CUDAGraph()
        with suppress(RuntimeError), _capturing(empty, stream):
            pass
        empty.reset()
        raise


@contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    from domainbed_icrm.runtime.process import collector_paused

    with (
        collector_paused(),  # Destroying anybody's old graph would spoil the capture.
        torch.cuda.stream(stream),  # `graph` stays on the stream if the capture fails.
        # Other threads load pictures meanwhile.
        torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"),
    ):
        yield


def say_why_not(reason: str, settings: JobSettings) -> None:
    """Only to a user who asked for one."""
    if settings.cuda_graph != "auto":
        notices.note(f"The step runs without a CUDA graph: {reason}.")


def why_not(method: Method, device: torch.device) -> str | None:
    """What is known before any step."""
    if not can_record(device):
        return f"the device is {device.type}"
    if method.settings.cuda_graph == "auto" and not all(map(_is_known, method.modules())):
        return "a user's own code may keep state where no check can see it"
    if method.overrides("backward", Method):
        return "the method has a backward of its own"
    if method.overrides("start_step", Method) and "phase" not in vars(type(method)):
        return f"{type(method).__name__} has a start_step, but defines no phase"
    if "capturable" not in method.optimizer.defaults:
        return f"{type(method.optimizer).__name__} cannot be captured"
    if method.settings.examples_per_pass:
        return "examples_per_pass reads the random state"
    return None


def _is_known(layer: object) -> bool:
    return type(layer).__module__.partition(".")[0] in KNOWN


class GraphedStep:
    def __init__(self, method: Method) -> None:
        self.method = method
        self.device = next(method.parameters()).device
        self.refused = False
        self.n_replays = 0
        self._captured: object = None
        self._replay: Callable[[], Tensor] | None = None
        self._graph = ExitStack()

    def close(self) -> None:
        """End the graph now. Left to the garbage collector, it could end during another's work."""
        self._captured = self._replay = None
        self._graph.close()

    def __call__(self, batch: Batch, rate_factor: float) -> Losses:
        method = self.method
        method.start_step()
        if not method.optimizer.state:  # A graph would make the moments anew at each replay.
            self.close()
        elif set(batch.sizes) != {method.settings.batch_size}:
            say_why_not("it has a short minibatch", method.settings)
        elif not self.refused:
            conditions = self._conditions(batch)
            if conditions != self._captured:
                self.close()
                self._captured = conditions
                self._capture(batch, rate_factor)
            if self._replay:
                self.n_replays += 1
                return {k: logged(v) for k, v in self._replayed(batch, rate_factor).items()}
        return {k: logged(v) for k, v in self._ordinary(batch, rate_factor).items()}

    def _conditions(self, batch: Batch) -> object:
        """All that a graph has built in."""
        optimizer = self.method.optimizer
        options = [
            {k: len(v) if k == "params" else v for k, v in group.items() if k != "lr"}
            for group in optimizer.param_groups
        ]
        return batch.sizes, batch.x.shape, self.method.phase(), optimizer, options

    def _ordinary(self, batch: Batch, rate_factor: float) -> dict[str, Tensor]:
        with scaled_rates(rate_factor):
            losses = self.method.gradients(batch)
            self.method.optimizer.step()
        return losses

    def _replayed(self, batch: Batch, rate_factor: float) -> dict[str, Tensor]:
        assert self._replay
        self._batch.x.copy_(batch.x)
        self._batch.y.copy_(batch.y)
        for rate, group in zip(self._rates, self.method.optimizer.param_groups, strict=True):
            rate.fill_(group["lr"] * rate_factor)
        return dict(zip(self._names, self._replay().clone().unbind(), strict=True))

    def _capture(self, batch: Batch, rate_factor: float) -> None:
        optimizer = self.method.optimizer
        optimizer.zero_grad()
        _move_counters(optimizer, self.device)
        before = Snapshot(self.method)
        try:
            self._record_and_check(batch, rate_factor, before)
        except Exception as error:  # A fault of the method's own recurs in the ordinary step.
            self.refused = True
            self.close()
            cause = str(error).strip().partition("\n")[0].rstrip(".")[:200]
            if not isinstance(error, UncapturableError):
                cause = f"its capture failed ({cause})"
            say_why_not(cause, self.method.settings)
        finally:
            before.restore()
        if self.refused and not optimizer.defaults.get("fused"):
            _move_counters(optimizer, torch.device("cpu"))

    def _record_and_check(self, batch: Batch, rate_factor: float, before: Snapshot) -> None:
        start = self._state()
        expected_losses, expected = self._ordinary(batch, rate_factor), self._state()
        if change := before.change_outside(self.device):
            raise UncapturableError(change)
        before.restore()
        self._batch = replace(batch, x=batch.x.clone(), y=batch.y.clone())
        self._names = list(expected_losses)
        # Adam divides by a captured rate, so at 0 the warm-up would run on weights of NaN.
        self._rates = [
            torch.full((), group["lr"] * rate_factor, device=self.device, dtype=torch.float32)
            for group in self.method.optimizer.param_groups
        ]

        def work() -> Tensor:
            losses = self._ordinary(self._batch, 1.0)
            return torch.stack([losses[name].float().reshape(()) for name in self._names])

        with self._capturable(), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the warm-up is not captured.
            self._replay = self._graph.enter_context(record(work, self.device))
        before.restore()
        losses, found = self._replayed(batch, rate_factor), self._state()
        agreeing = [
            *(
                (f - e).norm() <= TOLERANCE * (e - s).norm()
                for s, e, f in zip(start, expected, found, strict=True)
            ),
            *(
                losses[k].isclose(v.float(), LOSS_TOLERANCE, 1e-6)
                for k, v in expected_losses.items()
            ),
        ]
        if not all(agreeing):
            raise UncapturableError("its first replay differed from an ordinary step")

    @contextmanager
    def _capturable(self) -> Iterator[None]:
        """Only meanwhile, so that a resume point stays good for any device."""
        groups = self.method.optimizer.param_groups
        usual = [{key: group[key] for key in ("lr", "capturable")} for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            yield
        finally:
            for group, values in zip(groups, usual, strict=True):
                group.update(values)

    def _state(self) -> list[Tensor]:
        """The weights, the buffers, and each kind of the optimizer's moments, as a vector each."""
        method, states = self.method, list(self.method.optimizer.state.values())
        moments = ([state[name] for state in states if name in state] for name in states[0])
        kinds: list[list[Any]] = [list(method.parameters()), list(method.buffers()), *moments]
        return [torch.cat([t.detach().float().flatten() for t in kind]) for kind in kinds if kind]


def _move_counters(optimizer: Any, device: torch.device) -> None:
    """A graph needs them on its device, where an ordinary step would wait to read them."""
    for state in optimizer.state.values():
        if "step" in state:
            state["step"] = state["step"].to(device)
