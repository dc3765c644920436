"""The environment names of the host's datasets, read from its source: importing it loads torch."""

import ast
import contextlib

from domainbed_icrm import registry


def environment_names() -> dict[str, list[str]]:
    """By dataset. Empty without a checkout."""
    checkout = registry.host()
    if checkout is None:
        return {}
    try:
        return names_in((checkout.root / "domainbed" / "datasets.py").read_bytes())
    except (OSError, SyntaxError):
        return {}


def names_in(source: str | bytes) -> dict[str, list[str]]:
    """Each class's literal `ENVIRONMENTS`, its own or inherited."""
    found: dict[str, list[str]] = {}
    for node in ast.parse(source).body:
        if not isinstance(node, ast.ClassDef):
            continue
        names = next((found[b] for b in map(ast.unparse, node.bases) if b in found), None)
        for line in node.body:
            if isinstance(line, ast.Assign) and ast.unparse(line.targets[0]) == "ENVIRONMENTS":
                names = None
                with contextlib.suppress(ValueError, TypeError):  # Computed, or None.
                    names = [str(name) for name in ast.literal_eval(line.value)]
        if names:
            found[node.name] = names
    return found
