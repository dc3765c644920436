"""The GPT-2 head: linear read-in, causal transformer, linear read-out."""

import math
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from domainbed_icrm.settings import Hparams, Setting, Settings, integer, one_of

SIZES_AT_ONCE = 6
INIT_STD = 0.02


class GPT2Settings(Settings):
    n_layer = Setting(
        12, integer(1, 256), quick=2, tuned=lambda hp: 1 if hp.get("vector_inputs") else 2
    )
    n_head = Setting(4, integer(1, 256))
    n_embd = Setting(128, integer(1, 16384), quick=64)
    positions = Setting("learned", one_of("learned", "none"), quick="none")
    head_init = Setting("xavier", one_of("xavier", "gpt2"), quick="gpt2")


@dataclass(frozen=True)
class Memory:
    """A context's keys and values: for each layer, [..., heads, length, head_size]."""

    keys: tuple[Tensor, ...] = ()
    values: tuple[Tensor, ...] = ()

    @property
    def length(self) -> int:
        return self.keys[0].shape[-2] if self.keys else 0

    def first(self, length: int) -> "Memory":
        """Attention is causal, so this is exactly the memory of the context's prefix."""
        keys = tuple(layer[..., :length, :] for layer in self.keys)
        return Memory(keys, tuple(layer[..., :length, :] for layer in self.values))


class NoPositions(nn.Module):
    def forward(self, position_ids: Tensor) -> Tensor:
        return torch.zeros((), device=position_ids.device)


class Projection(nn.Module):
    """A linear layer whose weight is [inputs, outputs], as in GPT-2."""

    def __init__(self, n_inputs: int, n_outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(n_inputs, n_outputs).normal_(0, INIT_STD))
        self.bias = nn.Parameter(torch.zeros(n_outputs))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return torch.addmm(self.bias, x, self.weight)
        return torch.addmm(self.bias, x.flatten(0, -2), self.weight).unflatten(0, x.shape[:-1])


def _named(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _gpt2(width: int, n_layers: int, n_positions: int) -> nn.Module:
    """The weights of `transformers`' GPT2Model, by its names and from its draws."""

    def block() -> nn.Module:
        attention = _named(c_attn=Projection(width, 3 * width), c_proj=Projection(width, width))
        first, last = Projection(width, 4 * width), Projection(4 * width, width)
        mlp = _named(c_fc=first, act=nn.GELU("tanh"), c_proj=last)
        return _named(ln_1=nn.LayerNorm(width), attn=attention, ln_2=nn.LayerNorm(width), mlp=mlp)

    def initialise(layer: nn.Module) -> None:
        if isinstance(layer, nn.Embedding | Projection):
            nn.init.normal_(layer.weight, 0, INIT_STD)
        elif isinstance(last := getattr(layer, "c_proj", None), Projection):
            nn.init.normal_(last.weight, 0, INIT_STD / math.sqrt(2 * n_layers))

    return _named(
        wte=nn.Embedding(1, width),
        wpe=nn.Embedding(n_positions, width),
        h=nn.ModuleList(block() for _ in range(n_layers)),
        ln_f=nn.LayerNorm(width),
    ).apply(initialise)


class GPT2Head(nn.Module):
    """A test holds it to `transformers`' GPT-2.

    That library is slow to import, its pass makes a GPU wait, and its cache would copy a context's
    keys and values for each query.
    """

    def __init__(self, n_inputs: int, n_classes: int, n_positions: int, hparams: Hparams) -> None:
        super().__init__()
        settings = GPT2Settings(hparams)
        self.n_head = settings.n_head
        self.read_in = nn.Linear(n_inputs, settings.n_embd)
        self.gpt2: Any = _gpt2(settings.n_embd, settings.n_layer, n_positions)
        self.read_out = nn.Linear(settings.n_embd, n_classes)
        self.gpt2.wte.requires_grad_(False)  # There are no words to embed.
        if settings.positions == "none":
            self.gpt2.wpe = NoPositions()
        if settings.head_init == "xavier":  # As in the authors' code; otherwise GPT-2's own.
            for name, parameter in self.named_parameters():
                if parameter.ndim > 1:
                    nn.init.xavier_uniform_(parameter)
                elif name.endswith("bias"):
                    nn.init.zeros_(parameter)

    def forward(self, tokens: Tensor) -> Tensor:
        """One causal pass: tokens [sequences, length, n_embd] -> [sequences, length, classes]."""
        return self.masked(tokens, torch.arange(tokens.shape[1], device=tokens.device), None)

    def masked(self, tokens: Tensor, positions: Tensor, visible: Tensor | None) -> Tensor:
        """`forward` with positions [length] and a mask [length, length] of what each token sees."""
        hidden = tokens + self.gpt2.wpe(positions)
        for block in self.gpt2.h:
            q, k, v = self._project(block, hidden)
            mixed = F.scaled_dot_product_attention(q, k, v, visible, is_causal=visible is None)
            hidden = self._finish(block, hidden, mixed)
        return self.read_out(self.gpt2.ln_f(hidden))

    def remember(self, tokens: Tensor) -> Memory:
        """Gives the keys and values of contexts [..., length, n_embd]."""
        if not (length := tokens.shape[-2]):
            return Memory()
        hidden = tokens + self.gpt2.wpe(torch.arange(length, device=tokens.device))
        keys, values = [], []
        for block in self.gpt2.h:
            q, k, v = self._project(block, hidden)
            keys.append(k)
            values.append(v)
            if block is not self.gpt2.h[-1]:  # Nothing reads the last one's output.
                mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
                hidden = self._finish(block, hidden, mixed)
        return Memory(tuple(keys), tuple(values))

    def extend(self, memory: Memory, tokens: Tensor) -> tuple[Tensor, Memory]:
        """Append tokens [n, n_embd] to a context: their hidden states, and the longer memory."""
        if not len(tokens):
            return tokens, memory
        start = memory.length
        positions = torch.arange(start + len(tokens), device=tokens.device)
        visible = positions <= positions[start:, None] if len(tokens) > 1 else None
        hidden = tokens + self.gpt2.wpe(positions[start:])
        keys, values = [], []
        for layer, block in enumerate(self.gpt2.h):
            q, k, v = self._project(block, hidden)
            keys.append(torch.cat([memory.keys[layer], k], 1) if start else k)
            values.append(torch.cat([memory.values[layer], v], 1) if start else v)
            mixed = F.scaled_dot_product_attention(
                q[None], keys[-1][None], values[-1][None], visible
            )
            hidden = self._finish(block, hidden, mixed[0])
        return self.gpt2.ln_f(hidden), Memory(tuple(keys), tuple(values))

    def query(self, memory: Memory, tokens: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Each of tokens [..., n, n_embd] as the next after the context; none sees another.

        Gives the hidden states, and each layer's attention [..., heads, n, memory.length + 1].
        """
        attention: list[Tensor] = []
        lengths = tokens.new_full((1,), memory.length, dtype=torch.int64)
        return self.query_each(memory, tokens, lengths, attention.append), attention

    def query_prefixes(self, memory: Memory, tokens: Tensor, sizes: Sequence[int]) -> Tensor:
        """`query`'s hidden states after each prefix of the context: [sizes, ..., n, n_embd]."""
        count = tokens.shape[-2]
        found = []
        for start in range(0, len(sizes), SIZES_AT_ONCE):
            some = sizes[start : start + SIZES_AT_ONCE]
            lengths = torch.cat([tokens.new_full((count,), n, dtype=torch.int64) for n in some])
            repeated = torch.cat([tokens] * len(some), -2)
            hidden = self.query_each(memory.first(max(some)), repeated, lengths)
            found.append(hidden.unflatten(-2, (len(some), count)).movedim(-3, 0))
        return torch.cat(found)

    def query_each(
        self,
        memory: Memory,
        tokens: Tensor,
        lengths: Tensor,
        keep_attention: Callable[[Tensor], object] = id,
    ) -> Tensor:
        """`query`'s hidden states, where each token sees the first `lengths` [..., n] only."""
        unseen = torch.arange(memory.length, device=tokens.device) >= lengths[..., None, :, None]
        hidden = tokens + self.gpt2.wpe(lengths)
        for layer, block in enumerate(self.gpt2.h):
            q, k, v = self._project(block, hidden)
            keys = memory.keys[layer] if memory.keys else k[..., :0, :]
            values = memory.values[layer] if memory.keys else v[..., :0, :]
            q = q * q.shape[-1] ** -0.5
            scores = (q @ keys.mT).masked_fill_(unseen, -torch.inf)
            weights = torch.cat([scores, (q * k).sum(-1, keepdim=True)], -1).softmax(-1)
            hidden = self._finish(block, hidden, weights[..., :-1] @ values + weights[..., -1:] * v)
            keep_attention(weights)
        return self.gpt2.ln_f(hidden)

    def _project(self, block: Any, hidden: Tensor) -> tuple[Tensor, ...]:
        """Queries, keys and values, each [..., heads, n, head_size]."""
        projected = block.attn.c_attn(block.ln_1(hidden)).unflatten(-1, (3, self.n_head, -1))
        return projected.transpose(-4, -2).unbind(-3)

    def _finish(self, block: Any, hidden: Tensor, mixed: Tensor) -> Tensor:
        hidden = hidden + block.attn.c_proj(mixed.transpose(-3, -2).flatten(-2))
        return hidden + block.mlp(block.ln_2(hidden))
