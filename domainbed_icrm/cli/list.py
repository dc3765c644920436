"""`list`: every name that the commands take."""

import argparse
import textwrap
from typing import get_args

from domainbed_icrm import registry
from domainbed_icrm.registry import Kind


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def run(args: argparse.Namespace) -> int:
    for kind in [kind for kind in get_args(Kind) if kind != "wrapper"]:
        print(f"{kind.capitalize()}s")
        from_host = registry.host_entries(kind)
        for owner, entry in registry.owned_entries(kind):
            ours = owner == registry.DISTRIBUTION
            if entry.name in from_host and (entry.stand_in or not ours):
                continue  # The checkout's takes its place.
            is_hidden = ours and not registry.is_built_in(kind, entry.name)
            name = registry.built_in(entry.name) if is_hidden else entry.name
            aliases = f" (also {', '.join(entry.aliases)})" if entry.aliases else ""
            origin = "" if ours else f" [{owner}]"
            print(f"  {name:23}{entry.summary}{aliases}{origin}")
        for pattern, summary in _patterns(kind):
            print(f"  {pattern:23}{summary}")
        host = registry.host()
        if host and from_host:
            names = list(from_host) if kind == "launcher" else host.default_sweep(kind)
            text = f"From DomainBed: {', '.join(names)}"
            print(textwrap.fill(text, 100, initial_indent="  ", subsequent_indent="    "))
        print()
    if registry.host() is None:
        print(registry.NO_HOST)
    return 0


def _patterns(kind: Kind) -> list[tuple[str, str]]:
    if kind == "backbone":
        return [
            ("<timm name>", "any timm model, such as resnet18.a1_in1k"),
            ("<owner>/<model>", "a Hugging Face encoder, such as facebook/dinov2-small"),
        ]
    if kind != "algorithm":
        return []
    refused = [n for n in registry.host_entries(kind) if registry.algorithm(n).not_wrappable]
    bases = f"any base except {', '.join(refused)}" if refused else "any base"
    return [(f"<Base>{w.suffix}", f"{w.summary} on {bases}") for w in registry.wrappers()]
