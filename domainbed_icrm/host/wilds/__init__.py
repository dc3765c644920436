"""The only code that imports or patches WILDS. `wilds` is imported without its call home."""

import sys


def skip_version_check() -> None:
    """Import wilds without the thread in which it asks PyPI for its latest version."""
    if "wilds" in sys.modules:
        return
    # wilds starts no check if this package fails to import, which None brings about.
    loaded = sys.modules.get("outdated")
    sys.modules["outdated"] = None  # type: ignore[assignment]
    try:
        import wilds  # noqa: F401
    finally:
        del sys.modules["outdated"]
        if loaded:
            sys.modules["outdated"] = loaded
