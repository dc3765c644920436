"""Seeds, digests and checksums that are the same on every machine."""

import hashlib
import zlib
from collections.abc import Iterable
from typing import Any


def seed_hash(*parts: object) -> int:
    """DomainBed's seed for `parts`. It hashes their repr, so pass plain ints, strings and lists."""
    digest = hashlib.md5(repr(parts).encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest, "big") % 2**31


def fingerprint(*parts: object) -> str:
    """A short digest of arrays and plain values. Give it nothing that varies between machines."""
    import numpy as np

    digest = hashlib.sha256()
    for part in parts:
        is_array = isinstance(part, np.ndarray)
        digest.update(np.ascontiguousarray(part).data if is_array else repr(part).encode())
    return digest.hexdigest()[:12]


def weights_digest(tensors: Iterable[Any]) -> str:
    """By value alone: transformers renames and reorders layers between its versions."""
    return fingerprint(sorted(fingerprint(t.detach().cpu().numpy()) for t in tensors))


def checksum(parts: Iterable[Any]) -> int:
    """The CRC-32 of buffers that follow one another, by which a damaged file is known."""
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return value
