"""`--config`: a sweep's flags in a TOML file."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from domainbed_icrm.errors import UserError, nearest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def flags_in(path: Path, parser: argparse.ArgumentParser) -> list[str]:
    """Each key is a flag. A table, or a list of tables, is given as JSON."""
    try:
        settings = tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read {path} as TOML in UTF-8: {cause}.") from error
    if not settings:
        raise UserError(f"{path} is empty: it sets no flag.")
    actions = {a.dest: a for a in parser._actions if a.option_strings}
    del actions["help"], actions["config"]
    words = []
    for key, value in settings.items():
        if key not in actions:
            hint = nearest(key, actions) or " Hyperparameters go under [hparams]."
            raise UserError(f"{path}: {key!r} is no flag of this command.{hint}")
        words += _words(path, key, value, actions[key].nargs)
    return words


def _words(path: Path, key: str, value: Any, nargs: object) -> list[str]:
    if (nargs == 0) != isinstance(value, bool):
        raise UserError(f"{path}: {key} must {'be' if nargs == 0 else 'not be'} true or false.")
    if nargs == 0:
        return [f"--{key}"] * value
    if nargs == "+" and isinstance(value, list):
        return [f"--{key}", *map(str, value)]
    text = json.dumps(value, default=str) if isinstance(value, dict | list) else value
    return [f"--{key}={text}"]
