"""Which code and libraries a job runs."""

import ast
import re
import sys
from collections.abc import Collection, Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from domainbed_icrm.catalogue import hparams as hyperparameters
from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.hparam_owners import SHARED, for_checkout
from domainbed_icrm.records import Origin
from domainbed_icrm.settings import Hparams
from domainbed_icrm.train.job_args import JobArgs
from domainbed_icrm.train.reachable import METHODS_OWN, Statement, digest, reachable

LIBRARIES = ("torch", "torchvision", "numpy", "transformers", "timm", "pillow")


def method_code(algorithm: Any, helpers: Sequence[object]) -> list[Statement]:
    """Of the algorithm, any that it wraps, and its `helpers`; not the choice of backbones."""
    kinds = [type(part) for part in algorithm.modules() if callable(getattr(part, "update", None))]
    # A class that was made at run time has no source to name its parts in.
    kinds += [value for kind in kinds for value in vars(kind).values() if isinstance(value, type)]
    return reachable([*kinds, *map(type, helpers)], skip=_featurizer())


def origin_of(args: JobArgs, hparams: Hparams, algorithm: Any, helpers: Sequence[object]) -> Origin:
    entry = registry.plugin_entry("backbone", hparams["backbone"])
    builder = _featurizer() if hparams["backbone"] == "host" else [entry.load()] if entry else []
    code = {*method_code(algorithm, helpers), *reachable([*builder, args.dataset_entry.load()])}
    others = foreign(code)
    host = registry.host()
    return {
        "code": digest(others, _defaults(args, SHARED | quoted(others))),
        "own_code": digest(code.difference(others)),
        "host_edited": bool(host and host.edited),
        "libraries": _libraries(),
    }


def foreign(code: Collection[Statement]) -> list[Statement]:
    return [statement for statement in code if not statement.module.startswith(METHODS_OWN)]


def quoted(code: Collection[Statement]) -> set[str]:
    """The words that the code might look up among hyperparameters."""
    words = set()
    for node in (node for statement in code for node in ast.walk(statement.node)):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.add(node.value)
        elif isinstance(node, ast.Attribute) and re.search(
            r"(hp\w*|cfg|config|settings)$", ast.unparse(node.value)
        ):
            words.add(node.attr)
    return words


def _featurizer() -> list[Any]:
    return list(filter(None, [getattr(sys.modules.get("domainbed.networks"), "Featurizer", None)]))


def _defaults(args: JobArgs, names: Collection[str]) -> list[tuple[str, str]]:
    """An edit to a default or a search range changes the method, wherever it was made."""
    chosen = hyperparameters.parse(args.hparams)
    draws = hyperparameters.defaults_and_a_draw(args.algorithm, args.dataset_entry, chosen)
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
