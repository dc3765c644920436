"""Texts, as the token ids of the backbone's own tokenizer."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from domainbed_icrm import notices
from domainbed_icrm.core.records import Role
from domainbed_icrm.data.environment import Environment
from domainbed_icrm.data.readers import Reader
from domainbed_icrm.errors import UserError
from domainbed_icrm.registry.backbones import encoder_of
from domainbed_icrm.runtime.hashing import fingerprint
from domainbed_icrm.settings import Hparams, ReaderSettings

#: No token is this long, so the rest of a huge text need not be read.
CHARACTERS_PER_TOKEN = 100


@dataclass
class Tokens(Reader):
    """[n, max_tokens], with -1 after each text's end."""

    encoder: str
    max_tokens: int
    #: A digest of the vocabulary that a model was trained with.
    digest: str | None = None
    #: The column of the table that the texts came from.
    column: str | None = None

    @staticmethod
    def of(hparams: Hparams, column: str | None = None) -> "Tokens":
        if not (encoder := encoder_of(hparams)):
            raise UserError(
                f"Texts need a Hugging Face encoder as the backbone, not {hparams['backbone']}. "
                'For example, "backbone": "distilbert/distilbert-base-uncased".'
            )
        return Tokens(encoder, ReaderSettings(hparams).max_tokens, column=column)

    def is_one(self, x: Any) -> bool:
        return isinstance(x, str)

    def to_store(self) -> "Tokens":
        return replace(self, digest=_tokenizer(self.encoder)[1])

    def __call__(self, x: Any, name: str) -> Tensor:
        texts = as_texts(x[self.column] if self.column in getattr(x, "columns", ()) else x, name)
        tokenizer, digest, longest = _tokenizer(self.encoder)
        if self.digest not in (None, digest):
            raise UserError(f"The vocabulary of {self.encoder} has changed since training.")
        limit = min(self.max_tokens, longest)
        ids = np.full((len(texts), self.max_tokens), -1)
        starts = [text[: CHARACTERS_PER_TOKEN * limit] for text in texts]
        found = tokenizer(starts, truncation=True, max_length=limit)["input_ids"] if starts else []
        for row, own in zip(ids, found, strict=True):
            row[: len(own) or 1] = own or tokenizer.eos_token_id or 0
        if (ids[:, limit - 1] >= 0).any():
            notices.caveat(f"Texts are cut after {limit} tokens; max_tokens sets how many.")
        return torch.from_numpy(ids)


@lru_cache(maxsize=2)
def _tokenizer(name: str) -> tuple[Any, str, int]:
    """With its vocabulary's digest, and the longest text that its model takes."""
    from domainbed_icrm.foreign.hub import from_hub

    tokenizer, config = from_hub("AutoTokenizer", name), from_hub("AutoConfig", name)
    vocabulary = tokenizer.get_vocab()
    if len(vocabulary) <= len(tokenizer.all_special_tokens) + 1:
        raise UserError(f"The backbone {name} comes without a tokenizer's files.")
    positions = getattr(config, "max_position_embeddings", None) or 2**20
    longest = int(min(tokenizer.model_max_length, positions))
    return tokenizer, fingerprint(sorted(vocabulary.items())), longest


def composed(text: str) -> str:
    """One spelling for accented letters, which macOS stores in another."""
    return unicodedata.normalize("NFC", text)


def tidy(name: str) -> str:
    return composed(" ".join(name.split()))


def check_text(text: str, what: str) -> None:
    """Half of a surrogate pair is left where an emoji was cut in two, and cannot be written."""
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        raise UserError(
            f"{what} holds the lone surrogate {half[0]!a}, which is no character. Remove it, as "
            'with text.encode(errors="ignore").decode().'
        )


def as_texts(x: Any, name: str) -> list[str]:
    if isinstance(x, str) or getattr(x, "ndim", 1) != 1 or not hasattr(x, "__len__"):
        raise UserError(f"{name} must be a list of texts, not {type(x).__name__}.")
    for row, text in enumerate(x):
        if not isinstance(text, str):
            raise UserError(f"{name} must hold texts, but row {row} holds {text!r:.40}.")
        check_text(text, f"{name}, row {row},")
    # A file's line ends are no part of what it says.
    return [text.replace("\r\n", "\n").strip() for text in x]


def digests(texts: Sequence[str]) -> np.ndarray:
    """[n, 1], equal for equal texts."""
    found = (hashlib.sha256(text.encode(errors="replace")).digest()[:8] for text in texts)
    return np.frombuffer(b"".join(found), "<i8")[:, None]


class TextEnvironment(Environment):
    def __init__(
        self, name: str, role: Role | None, texts: list[str], labels: np.ndarray, tokens: Reader
    ) -> None:
        super().__init__(name, role, labels)
        self.texts, self.tokens = texts, tokens

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        return self.tokens([self.texts[index] for index in indices], "The texts")

    def stored(self, indices: np.ndarray) -> np.ndarray:
        return digests([self.texts[index] for index in indices])
