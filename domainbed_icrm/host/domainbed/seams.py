"""The places where DomainBed can be joined, and whether a checkout really has each."""

import ast
from collections.abc import Callable

from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.host.domainbed.source import PACKAGE, Source, takes

#: Why a module lacks the seam, or None if it has it.
Check = Callable[[Source, str], str | None]


def _algorithms(source: Source, module: str) -> str | None:
    for name in ("Algorithm", BASELINE):
        members = source.members(module, name)
        build, update = members.get("__init__"), members.get("update")
        if isinstance(build, ast.FunctionDef) and not takes(build.args, 5):
            return f"{name} is not built from (input_shape, num_classes, num_domains, hparams)"
        if isinstance(update, ast.FunctionDef) and not _takes_minibatches(update.args):
            return f"{name}.update takes ({ast.unparse(update.args)}), not a list of minibatches"
    return None if source.definitions(module) else "it defines nothing"


def _takes_minibatches(arguments: ast.arguments) -> bool:
    names = [argument.arg for argument in arguments.args]
    return takes(arguments, 2) or (takes(arguments, 3) and names[2].startswith(("unl", "uda")))


def _datasets(source: Source, module: str) -> str | None:
    if not source.definitions(module).keys() & {"DATASETS", "get_dataset_class"}:
        return "it has neither DATASETS nor get_dataset_class"
    builds = [source.members(module, n).get("__init__") for n in source.listed(module, "DATASETS")]
    fits = [takes(build.args, 4) for build in builds if isinstance(build, ast.FunctionDef)]
    return "no dataset is built from (root, test_envs, hparams)" if fits and not any(fits) else None


def _function(name: str, *parameters: str) -> Check:
    def check(source: Source, module: str) -> str | None:
        arguments = source.function(module, name)
        fits = arguments and takes(arguments, len(parameters))
        return None if fits else f"it has no {name}({', '.join(parameters)})"

    return check


def _launchers(source: Source, module: str) -> str | None:
    return None if "REGISTRY" in source.definitions(module) else "it has no REGISTRY"


#: By module, within the package.
SEAMS: dict[str, Check] = {
    "algorithms": _algorithms,
    "datasets": _datasets,
    "hparams_registry": _function("default_hparams", "algorithm", "dataset"),
    "networks": _function("Featurizer", "input_shape", "hparams"),
    "command_launchers": _launchers,
}


def why_missing(source: Source, seam: str) -> str | None:
    module = f"{PACKAGE}.{seam}"
    return SEAMS[seam](source, module) if source.path(module) else "there is no such module"
