"""Seeds derived from names."""

import hashlib


def seed_hash(*parts: object) -> int:
    """DomainBed's seed for `parts`. It hashes their repr, so pass plain ints, strings and lists."""
    digest = hashlib.md5(repr(parts).encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest, "big") % 2**31
