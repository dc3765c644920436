"""`sweep.json`: jobs that have not started have no files, so only this list tells of them."""

import json
from collections.abc import Iterable
from pathlib import Path

from domainbed_icrm import notices
from domainbed_icrm.errors import UserError
from domainbed_icrm.files import write_error, write_text

FORMAT = 1
PLAN = "sweep.json"


def planned(output_dir: Path) -> list[str]:
    """The jobs' folder names."""
    return _read(output_dir / PLAN) or []


def remember(output_dir: Path, names: Iterable[str]) -> None:
    path = output_dir / PLAN
    earlier = _read(path)
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        if earlier is None:
            path.replace(path.with_name(f"{PLAN}.damaged"))
    except OSError as error:
        raise write_error(output_dir, error) from error
    write_text(path, json.dumps({"format": FORMAT, "jobs": sorted({*(earlier or []), *names})}))


def _read(path: Path) -> list[str] | None:
    """None if it is damaged."""
    try:
        plan = json.loads(path.read_bytes())
        if plan["format"] <= FORMAT:
            if not isinstance(plan["jobs"], list):
                raise TypeError("its jobs are not a list")
            return [str(name) for name in plan["jobs"]]
    except (FileNotFoundError, NotADirectoryError):
        return []
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        notices.warn(
            f"{path} is damaged or unreadable ({error!r}), so jobs that were planned and never "
            "started are not counted. Launching the sweep again writes a new one."
        )
        return None
    raise UserError(f"{path} is from a newer domainbed-icrm (format {plan['format']}). Upgrade it.")
