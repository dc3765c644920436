"""What the start-up hook does when DomainBed or wilds is imported."""

import importlib.util
import pkgutil
import sys
import traceback
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from domainbed_icrm import notices
from domainbed_icrm.host.domainbed.flags import SCRIPTS, fork_flags_among, refusal

#: module -> the function that is called with it once it has loaded
PATCHES = {
    "domainbed.algorithms": "domainbed_icrm.host.domainbed.patches:add_algorithms",
    "domainbed.datasets": "domainbed_icrm.host.domainbed.patches:add_datasets",
    "domainbed.hparams_registry": "domainbed_icrm.host.domainbed.patches:add_hparams",
    "domainbed.command_launchers": "domainbed_icrm.host.domainbed.patches:add_launchers",
    "domainbed.networks": "domainbed_icrm.host.domainbed.patches:add_backbones",
    "wilds": "domainbed_icrm.host.wilds.patch:add_datasets",
}
_ENTER = "__import__('domainbed_icrm.startup', fromlist=['enter']).enter(globals())"

NO_PACKAGE = "No DomainBed is importable"

_standing_down = False


def stand_down() -> None:
    """Leave every later import alone: the host's own script is about to run."""
    global _standing_down
    _standing_down = True


def enter(namespace: dict[str, Any]) -> None:
    """Runs in place of a script's code. Spawned workers run it too, but not as `__main__`."""
    from domainbed_icrm.cli.routing import why_routed
    from domainbed_icrm.host.domainbed import checkout

    notices.print_from_now_on()
    spec = namespace["__spec__"]
    command, argv = SCRIPTS[spec.name], sys.argv[1:]
    if not spec.loader.path:
        absent = f"The checkout has no {spec.name}" if checkout.locate() else NO_PACKAGE
        print(f"{absent}; running `domainbed-icrm {command}`.", file=sys.stderr)
        if not checkout.locate():
            for package in ("domainbed.scripts", "domainbed"):
                sys.modules.pop(package, None)
    elif namespace["__name__"] != "__main__":
        return exec(spec.loader.host_code(), namespace)
    elif not (reason := why_routed(command, argv)):
        stand_down()
        return exec(spec.loader.host_code(), namespace)
    elif own := fork_flags_among(command, argv):
        print(f"error: {refusal(command, own[0], reason)}", file=sys.stderr)
        sys.exit(2)
    from domainbed_icrm.cli.main import main

    # Worker processes import the main module again, by this name.
    namespace["__spec__"] = importlib.util.find_spec("domainbed_icrm.__main__")
    sys.exit(main([command, *argv]))


class PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        try:
            if self.name == "wilds":
                return pkgutil.resolve_name(PATCHES[self.name])(module)
            from domainbed_icrm.host.domainbed import checkout

            if (found := checkout.find()) and found.has(self.name.partition(".")[2]):
                pkgutil.resolve_name(PATCHES[self.name])(module, _is_imported_from(found.root))
        except Exception as error:
            notices.warn(f"domainbed-icrm left {self.name} as it is: {error!r}")


def _is_imported_from(root: Path) -> bool:
    """True if the import is the checkout's own: by one of its scripts, modules or tests."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    machinery = ("importlib", "_frozen_importlib", __name__)
    importer = next(f for f in frames if not f.f_globals.get("__name__", "").startswith(machinery))
    file = Path(importer.f_globals.get("__file__") or "/").resolve()
    installed = {"site-packages", "dist-packages"}.intersection(file.parts)
    return file.is_relative_to(root / "domainbed" if installed else root)


class ScriptLoader(SourceFileLoader):
    """Puts the choice of route in front of a script. `python -m` runs what `get_code` gives."""

    def get_code(self, fullname: str) -> CodeType:
        return compile(_ENTER, "<domainbed-icrm routing>", "exec")

    def host_code(self) -> CodeType | None:
        return super().get_code(self.name)


def find_spec(name: str, path: Any, boot_finder: object) -> ModuleSpec | None:
    if _standing_down:
        return None
    others = (f for f in sys.meta_path if f is not boot_finder and hasattr(f, "find_spec"))
    spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
    if spec is None:
        return _without_host(name)
    if name == "domainbed":
        from domainbed_icrm.cli.routing import check_direct_run

        check_direct_run(spec.submodule_search_locations or [])
    if type(spec.loader) is SourceFileLoader and spec.origin:
        if name in SCRIPTS:
            spec.loader = ScriptLoader(name, spec.origin)
        elif name in PATCHES:
            spec.loader = PatchingLoader(name, spec.origin)
    return spec


def _without_host(name: str) -> ModuleSpec | None:
    """Just enough for `python -m` to reach a script's name; `import domainbed` still fails."""
    starting = sys.argv[:1] == ["-m"]
    module = sys.orig_argv[-len(sys.argv)].removeprefix("-m") if starting else ""
    if module not in SCRIPTS or not f"{module}.".startswith(f"{name}."):
        return None
    if name != "domainbed":  # A fork may lack the script; then only a plugin's name calls for it.
        from domainbed_icrm.cli.routing import needs_plugin
        from domainbed_icrm.host.domainbed import checkout

        if checkout.locate() and not needs_plugin(SCRIPTS[module], sys.argv[1:]):
            return None
    if name == module:
        return ModuleSpec(name, ScriptLoader(name, ""), origin="domainbed-icrm")
    return ModuleSpec(name, None, is_package=True)
