"""In-Context Risk Minimization (Gupta, Jegelka, Lopez-Paz and Ahuja, 2024)."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from typing_extensions import Self

from domainbed_icrm import registry
from domainbed_icrm.core.predictor import Blockwise, Shape, Stream
from domainbed_icrm.core.task import ANY_TASK
from domainbed_icrm.data.batch import Batch
from domainbed_icrm.entries import AlgorithmEntry
from domainbed_icrm.errors import UserError
from domainbed_icrm.methods.base import Loss, Method
from domainbed_icrm.networks.backbone import build_backbone
from domainbed_icrm.networks.context_scaling import (
    ContextScaling,
    Sums,
    context_sums,
    follow_context,
    read_after,
    read_in_turn,
)
from domainbed_icrm.networks.gpt2 import GPT2Head, GPT2Settings, Memory
from domainbed_icrm.registry.backbones import is_frozen_encoder, is_pretrained
from domainbed_icrm.registry.presets import (
    CORRUPTION_BACKBONES,
    fixed,
    for_classes,
    for_vectors,
    table6,
    unless_vectors,
)
from domainbed_icrm.settings import (
    BOOLEAN,
    FOR_A_CPU,
    MAX_CONTEXT,
    PRESETS,
    BackboneSettings,
    Hparam,
    Hparams,
    Setting,
    integer,
    override,
)

#: The memory of a token in the GPT-2, where an input in the backbone takes 1.
TOKEN_COST = 1 / 8


TUNED_FOR = {
    # Variety would teach the first layers to distrust the context.
    "CIFAR10C": fixed(n_layer=1, n_embd=128, context_variety=0.0),
    "TinyImageNetC": fixed(n_layer=1, n_embd=256, context_variety=0.0),
}


def _extends_by_default(hparams: Hparams) -> bool:
    """Another backbone may take only the inputs' own width, or have no BatchNorm."""
    if hparams["vector_inputs"]:
        return hparams["backbone"] in ("tuned_mlp", "by_shape") or is_frozen_encoder(hparams)
    return hparams["backbone"] in CORRUPTION_BACKBONES.values() and not hparams["freeze_bn"]


class ICRMSettings(GPT2Settings, BackboneSettings):
    context_length = Setting(100, integer(1, MAX_CONTEXT), quick=31, tuned=for_vectors(47, 100, 31))
    batch_size = Setting[int](lambda hparams: hparams["context_length"] + 1)
    sequences_per_pass = Setting(0, integer(0))
    freeze_bn = Setting[bool](is_pretrained)
    compile = Setting(False, BOOLEAN)
    extended_inputs = Setting[bool](_extends_by_default, BOOLEAN)

    @classmethod
    def specs(cls, dataset: str = "", preset: str = PRESETS[0]) -> dict[str, Hparam]:
        specs = super().specs(dataset, preset)
        if preset == "tuned":  # Without it, label shift makes context worse than none.
            specs["context_variety"] = for_classes(lambda hp: 0.25 if hp["vector_inputs"] else 0.15)
            specs = override(specs, TUNED_FOR.get(dataset, {}))
        if preset == "release" and dataset in ("FEMNIST", "RareGroupRotatedMNIST", "RotatedDigits"):
            return specs | fixed(backbone="release_convnet")
        if dataset in registry.host_entries("dataset"):
            small = registry.dataset(dataset).small_images
            search = {} if preset in FOR_A_CPU and small else table6(small)
            if preset == "tuned":
                search = {name: unless_vectors(name, spec) for name, spec in search.items()}
            return specs | search
        return specs

    @property
    def longest_context(self) -> int:
        """In training."""
        return min(self.context_length, self.batch_size - 1)

    def check(self, algorithm: AlgorithmEntry) -> None:
        if self.n_embd % self.n_head:
            raise UserError(f"n_embd ({self.n_embd}) must be a multiple of n_head ({self.n_head}).")
        if (
            self.extended_inputs
            and self.examples_per_pass
            and algorithm.load().network_class.can_extend
        ):
            raise UserError(
                "examples_per_pass would cut the sequences that extended_inputs reads. "
                "Use sequences_per_pass."
            )
        asked, trained = max(self.context_sizes), self.longest_context
        if asked > trained and self.positions == "learned" and algorithm.load().uses_positions:
            raise UserError(
                f"context_sizes goes up to {asked}, but {algorithm.name} learns positions for a "
                f"context of only {trained} (context_length {self.context_length}, batch_size "
                f"{self.batch_size}). Lower context_sizes, raise those, or set positions to none."
            )

    def unused(self) -> dict[str, str]:
        if self.batch_size > self.context_length:
            return {}
        return {"context_length": f"a sequence cannot outgrow batch_size ({self.batch_size})"}


class UnextendedSettings(ICRMSettings):
    extended_inputs = Setting(False, BOOLEAN)

    def unused(self) -> dict[str, str]:
        return super().unused() | {"extended_inputs": "its tokens never depend on the context"}


class ICRMNetwork(nn.Module):
    """h(x_j; x_1 .. x_{j-1}) at every position j. Variants replace `read`.

    With `extended_inputs` (section 5), the backbone also gets a vector as the examples before it
    standardise it; for pictures and signals, its BatchNorm layers follow them. A token then depends
    on its context, so `encode` cannot make it.
    """

    can_extend = True

    def __init__(self, input_shape: Shape, num_classes: int, hparams: Hparams) -> None:
        super().__init__()
        settings = ICRMSettings(hparams)
        self.is_extended = self.can_extend and settings.extended_inputs
        is_scaled = self.is_extended and len(input_shape) == 1
        self.scaling = ContextScaling(input_shape) if is_scaled else None
        widened = (2 * input_shape[0],) if is_scaled else input_shape
        self.featurizer = build_backbone(widened, hparams)
        n_positions = settings.context_length + 1
        self.head = GPT2Head(self.featurizer.n_outputs, num_classes, n_positions, hparams)
        self.frozen = settings.freeze_backbone and not is_frozen_encoder(hparams)
        if self.frozen:
            self.featurizer.requires_grad_(False).eval()
        if self.is_extended and not is_scaled:
            follow_context(self.featurizer)
        self.input_ndim = len(input_shape)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.featurizer.train(mode and not self.frozen)
        return self

    def encode(self, x: Tensor) -> Tensor:
        if self.is_extended:
            return x
        cached = self.frozen and x.ndim <= self.input_ndim  # The training loop gives features.
        return self.head.read_in(x if cached else self.featurizer(x))

    def tokens(self, sequences: Tensor, before: Sums = ()) -> tuple[Tensor, Sums]:
        """Of encoded sequences, each example as those before it extend it; and their sums."""
        if not self.is_extended:
            return sequences, before
        shape = sequences.shape[: -self.input_ndim]
        if not shape[-1]:  # Not every backbone can take an empty batch.
            return sequences.new_zeros(*shape, self.head.read_in.out_features), before
        return read_in_turn(self._extended_token, sequences, shape, before)

    def query_tokens(self, queries: Tensor, sums: Sums, lengths: Tensor) -> Tensor:
        """Of encoded queries, each after the first `lengths` examples of the context."""
        if not self.is_extended:
            return queries
        shape = queries.shape[: -self.input_ndim]
        return read_after(self._extended_token, queries, shape, sums, lengths)

    def _extended_token(self, x: Tensor) -> Tensor:
        if self.scaling:
            x = torch.cat([x, self.scaling(x, context_sums(self.scaling.moments(x)))], -1)
        return self.head.read_in(self.featurizer(x))

    def prompt(self, queries: Tensor, context: Tensor, lengths: Tensor) -> tuple[Memory, Tensor]:
        """The context's memory, and each query's token after its first `lengths` [..., n] rows."""
        tokens, sums = self.tokens(context)
        return self.head.remember(tokens), self.query_tokens(queries, sums, lengths)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """x [sequences, length, *input_shape] -> logits [sequences, length, classes]."""
        tokens, _ = self.tokens(self.encode(x.flatten(0, 1)).unflatten(0, y.shape))
        return self.read(tokens, y)

    def read(self, tokens: Tensor, y: Tensor) -> Tensor:
        return self.head(tokens)

    def answer(self, queries: Tensor, tokens: Tensor, sums: Sums, sizes: Sequence[int]) -> Tensor:
        """`tokens` and `sums` are the context's. All may have an axis of blocks in front."""
        head, memory = self.head, self.head.remember(tokens)
        if not self.is_extended:
            return head.read_out(head.query_prefixes(memory, queries, sizes))
        hidden = []
        for size in sizes:
            own = self.query_tokens(queries, sums, tokens.new_full((1,), size, dtype=torch.int64))
            hidden.append(head.query(memory.first(size), own)[0])
        return head.read_out(torch.stack(hidden))


class ICRM(Method, stateless=True):
    """Minimises equation 5: the loss at every position of sequences from one environment."""

    settings = ICRMSettings()
    tasks = ANY_TASK
    network_class = ICRMNetwork
    fused_adam = True
    #: True if each context example takes up a position.
    uses_positions = True

    def _build_for(self, input_shape: Shape, num_classes: int) -> None:
        self.network = self.network_class(input_shape, num_classes, self.hparams)
        if self.settings.compile:
            self.network.compile()
        self.sequence_length = self.settings.context_length + 1
        if self.uses_positions and self.settings.positions == "learned":
            self.max_context = self.settings.longest_context

    @property
    def featurizer(self) -> nn.Module:
        return self.network.featurizer

    def loss(self, batch: Batch) -> Loss:
        return self.task.loss(self.logits(batch), batch.y)

    def logits(self, batch: Batch) -> Tensor:
        """Each of the batch's groups is a sequence, and all have one length."""
        return self.network(batch.stacked(batch.x), batch.stacked(batch.y)).flatten(0, 1)

    def passes(self, batch: Batch) -> list[Batch]:
        """Cut each minibatch into sequences, and take those of one length together."""
        sequences = batch.cut(self.sequence_length)
        by_length = defaultdict(list)
        for number, length in enumerate(sequences.sizes):
            by_length[length].append(number)
        count = self.settings.sequences_per_pass or len(sequences.sizes)
        return [
            sequences.take(numbers[start : start + count])
            for numbers in by_length.values()
            for start in range(0, len(numbers), count)
        ]

    def frozen_backbone(self) -> nn.Module | None:
        return self.featurizer if self.network.frozen and not self.network.is_extended else None

    def encode(self, x: Tensor) -> Tensor:
        return self.network.encode(x)

    def answer(self, queries: Tensor, context: Tensor, sizes: Sequence[int]) -> Tensor:
        return self.network.answer(queries, *self.network.tokens(context), sizes)

    def blockwise(self) -> Blockwise | None:
        each = self._answer_each if self._reads_examples else None
        if self.network.is_extended and not self.network.scaling:  # Each passes the backbone.
            return Blockwise(self.encode, self.ask, math.prod(self.input_shape), 1, 1, each)
        return Blockwise(self.encode, self.ask, self.settings.n_embd, TOKEN_COST, TOKEN_COST, each)

    def precompute(self, context: Tensor, labels: Tensor | None) -> Callable[[Tensor], Tensor]:
        network, head = self.network, self.network.head
        read, sums = network.tokens(context)
        memory, length = head.remember(read), read.new_full((1,), len(read), dtype=torch.int64)

        def answer(queries: Tensor) -> Tensor:
            tokens = network.query_tokens(queries, sums, length)
            # For a lone query, the next token is the same in half the operations.
            attend = head.extend if len(tokens) == 1 else head.query
            return head.read_out(attend(memory, tokens)[0])

        return answer

    def _answer_each(self, queries: Tensor, context: Tensor, lengths: Tensor) -> Tensor:
        head, prompt = self.network.head, self.network.prompt(queries, context, lengths)
        return head.read_out(head.query_each(*prompt, lengths))

    def attend(self, x: Tensor, context: Tensor) -> tuple[Tensor, list[Tensor]]:
        if not self._reads_examples:
            return super().attend(x, context)
        x, context = self.encode(torch.cat([x, context])).split([len(x), len(context)])
        lengths = torch.tensor([len(context)], device=x.device)
        return self.network.head.query(*self.network.prompt(x, context, lengths))

    def stream(self, window: int | None = None, stride: int = 1) -> Stream:
        return CachedStream(self, window, stride)

    @property
    def _reads_examples(self) -> bool:
        """True if the GPT-2's tokens are the context's examples as they are."""
        return type(self.network) is ICRMNetwork


class CachedStream(Stream):
    """Keeps the context's keys, values and sums, so a new input costs one token's work."""

    method: ICRM
    _memory: Memory
    _sums: Sums

    def _score(self, query: Tensor, outliers: Tensor) -> Tensor:
        if outliers.any():
            return super()._score(query, outliers)
        network, head = self.method.network, self.method.network.head
        unread = torch.cat([*self._encoded[self._memory.length :], query])
        tokens, self._sums = network.tokens(unread, self._sums)
        hidden, self._memory = head.extend(self._memory, tokens)
        return head.read_out(hidden[-1:])

    def _forget(self) -> None:
        # Every key and value past the first layer depends on the examples that were dropped.
        self._memory, self._sums = Memory(), ()
