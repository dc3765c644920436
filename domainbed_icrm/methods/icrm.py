"""In-Context Risk Minimization (Gupta, Jegelka, Lopez-Paz and Ahuja, 2024)."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from typing_extensions import Self

from domainbed_icrm.hooks import Hparams
from domainbed_icrm.methods.base import Losses, Method, Minibatches, adam, logged
from domainbed_icrm.methods.stream import Stream
from domainbed_icrm.networks.backbone import Shape, build_backbone
from domainbed_icrm.networks.gpt2 import GPT2Head, Memory
from domainbed_icrm.torch_versions import HAS_FUSED_ADAM


class ICRMNetwork(nn.Module):
    """h(x_j; x_1 .. x_{j-1}) at every position j. Variants replace `read` and `answer`."""

    def __init__(self, input_shape: Shape, num_classes: int, hparams: Hparams) -> None:
        super().__init__()
        self.featurizer = build_backbone(input_shape, hparams)
        n_positions = hparams["context_length"] + 1
        self.head = GPT2Head(self.featurizer.n_outputs, num_classes, n_positions, hparams)
        self.frozen: bool = hparams["freeze_backbone"]
        if self.frozen:
            self.featurizer.requires_grad_(False).eval()
        self.input_ndim = 1 + len(input_shape)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.featurizer.train(mode and not self.frozen)
        return self

    def encode(self, x: Tensor) -> Tensor:
        cached = self.frozen and x.ndim < self.input_ndim  # The training loop gives features.
        return self.head.read_in(x if cached else self.featurizer(x))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """x [sequences, length, *input_shape] -> logits [sequences, length, classes]."""
        return self.read(self.encode(x.flatten(0, 1)).unflatten(0, y.shape), y)

    def read(self, tokens: Tensor, y: Tensor) -> Tensor:
        return self.head(tokens)

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None
    ) -> Tensor:
        _, memory = self.head.extend(Memory(), context)
        hidden = [self.head.query(memory.first(size), queries)[0] for size in sizes]
        return self.head.read_out(torch.stack(hidden))


class ICRM(Method):
    """Minimises equation 5: the loss at every position of sequences from one environment."""

    network_class = ICRMNetwork
    #: True if each context example takes up a position.
    uses_positions = True

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.network = self.network_class(input_shape, num_classes, hparams)
        self.optimizer = adam(self.network, hparams, fused=HAS_FUSED_ADAM or None)
        if hparams["compile"]:
            self.network.compile()
        self.sequence_length: int = hparams["context_length"] + 1
        if self.uses_positions and hparams["positions"] == "learned":
            self.max_context = min(self.sequence_length, hparams["batch_size"]) - 1

    @property
    def featurizer(self) -> nn.Module:
        return self.network.featurizer

    def update(self, minibatches: Minibatches, unlabeled: object = None) -> Losses:
        self.optimizer.zero_grad()
        parts = []
        for part in self.erm_losses(minibatches):
            part.backward()
            parts.append(part.detach())
        self.optimizer.step()
        return {"loss": logged(torch.stack(parts).sum())}

    def erm_losses(self, minibatches: Minibatches) -> Iterator[Tensor]:
        """The mean loss, in parts that each hold the activations of `sequences_per_pass`."""
        n_examples = sum(len(y) for _, y in minibatches)
        passes = list(self._sequences(minibatches))
        for left, (x, y) in enumerate(passes, 1 - len(passes)):
            # Processes may make unequal numbers of passes, so only the last may meet the others.
            with getattr(self.network, "no_sync", nullcontext)() if left else nullcontext():
                logits = self.network(x, y)
            yield F.cross_entropy(logits.flatten(0, 1), y.flatten(), reduction="sum") / n_examples

    def _sequences(self, minibatches: Minibatches) -> Iterator[tuple[Tensor, Tensor]]:
        """Cut each minibatch into sequences, and stack those of one length."""
        by_length = defaultdict(list)
        for x, y in minibatches:
            for sequence in zip(*(t.split(self.sequence_length) for t in (x, y)), strict=True):
                by_length[len(sequence[1])].append(sequence)
        for sequences in by_length.values():
            per_pass = self.hparams["sequences_per_pass"] or len(sequences)
            for start in range(0, len(sequences), per_pass):
                xs, ys = zip(*sequences[start : start + per_pass], strict=True)
                yield torch.stack(xs), torch.stack(ys)

    def encode(self, x: Tensor) -> Tensor:
        return self.network.encode(x)

    def answer(
        self, queries: Tensor, context: Tensor, sizes: Sequence[int], labels: Tensor | None = None
    ) -> Tensor:
        return self.network.answer(queries, context, sizes, labels)

    def stream(self, window: int | None = None, stride: int = 1) -> Stream:
        plain = self.network_class is ICRMNetwork
        return CachedStream(self, window, stride) if plain else Stream(self, window, stride)


class CachedStream(Stream):
    """Keeps the context's keys and values, so a new input costs one token's work."""

    method: ICRM
    _memory: Memory

    def _score(self, query: Tensor) -> Tensor:
        head = self.method.network.head
        unread = torch.cat([*self._encoded[len(self._memory) :], query])
        hidden, self._memory = head.extend(self._memory, unread)
        return head.read_out(hidden[-1:])

    def _forget(self) -> None:
        # Every key and value past the first layer depends on the examples that were dropped.
        self._memory = Memory()
