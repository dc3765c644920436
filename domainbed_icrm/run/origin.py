"""Which code and libraries a job runs."""

import ast
import re
import sys
from collections.abc import Collection
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from domainbed_icrm import hparams as hyperparameters
from domainbed_icrm import registry
from domainbed_icrm.hooks import Hparams
from domainbed_icrm.hparam_owners import SHARED, for_checkout
from domainbed_icrm.records import Origin
from domainbed_icrm.run.job_args import JobArgs
from domainbed_icrm.run.reachable import Statement, digest, reachable

LIBRARIES = ("torch", "torchvision", "numpy", "transformers", "timm", "pillow")
#: The parts of this package that are a method's code.
_OWN = ("domainbed_icrm.methods", "domainbed_icrm.networks")


def method_code(algorithm: Any) -> list[Statement]:
    """Of the algorithm and any that it wraps, without the choice of backbones."""
    parts = [part for part in algorithm.modules() if callable(getattr(part, "update", None))]
    return reachable(map(type, parts), skip=_featurizer())


def origin_of(args: JobArgs, hparams: Hparams, algorithm: Any) -> Origin:
    entry = registry.plugin_entry("backbone", hparams["backbone"])
    builder = _featurizer() if hparams["backbone"] == "host" else [entry.load()] if entry else []
    code = {*method_code(algorithm), *reachable([*builder, registry.dataset(args.dataset).load()])}
    others = foreign(code)
    host = registry.host()
    return {
        "code": digest(others, _defaults(args, SHARED | quoted(others))),
        "own_code": digest(s for s in code if s.module.startswith(_OWN)),
        "host_edited": bool(host and host.edited),
        "libraries": _libraries(),
    }


def foreign(code: Collection[Statement]) -> list[Statement]:
    return [statement for statement in code if statement.module.split(".")[0] != "domainbed_icrm"]


def quoted(code: Collection[Statement]) -> set[str]:
    """The words that the code might look up among hyperparameters."""
    words = set()
    for node in (node for statement in code for node in ast.walk(statement.node)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.add(node.value)
        elif isinstance(node, ast.Attribute) and re.search(
            r"(hp\w*|cfg|config)$", ast.unparse(node.value)
        ):
            words.add(node.attr)
    return words


def _featurizer() -> list[Any]:
    return list(filter(None, [getattr(sys.modules.get("domainbed.networks"), "Featurizer", None)]))


def _defaults(args: JobArgs, names: Collection[str]) -> list[tuple[str, str]]:
    """An edit to a default or a search range changes the method, wherever it was made."""
    chosen = hyperparameters.parse(args.hparams)
    draws = hyperparameters.defaults_and_a_draw(args.algorithm, args.dataset, chosen)
    return [
        (name, f"{value:.6g}" if isinstance(value, float) else repr(value))
        for draw in draws
        for name, value in sorted(for_checkout(draw).items())
        if name in names
    ]


@cache
def _libraries() -> dict[str, str]:
    found = {}
    for name in LIBRARIES:
        try:
            found[name] = version(name).partition("+")[0]
        except PackageNotFoundError:  # Such as pillow-simd in place of pillow.
            continue
    return found
