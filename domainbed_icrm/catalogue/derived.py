"""Algorithm entries that follow from others: an adapter's, and a wrapper's around a base."""

from dataclasses import dataclass
from typing import Any

from domainbed_icrm.entries import AlgorithmEntry, Entry, WrapperEntry
from domainbed_icrm.errors import UserError

#: It has a class for each adapter.
ADAPTED = "domainbed_icrm.adapt.trained"


def of_adapter(adapter: Entry, unique_name: str) -> AlgorithmEntry:
    return AlgorithmEntry(
        adapter.name,
        f"{ADAPTED}:{unique_name}",
        adapter.summary,
        aliases=adapter.aliases,
        has_settings=True,
        any_envs=True,
        distributed=True,
    )


@dataclass(frozen=True, kw_only=True)
class _Wrapped(AlgorithmEntry):
    def load(self) -> Any:
        return super().load().around(self.name, self.base)


def wrapped(name: str, wrapper: WrapperEntry, base: AlgorithmEntry) -> AlgorithmEntry:
    if reason := why_not_wrappable(base):
        raise UserError(f"{wrapper.name} cannot wrap {base.name} faithfully: {reason}.")
    return _Wrapped(
        name,
        wrapper.target,
        f"{base.name} with {wrapper.summary}",
        has_settings=True,
        any_envs=base.any_envs,
        sampling=base.sampling,
        trainer=wrapper.trainer,
        base=base.name,
    )


def why_not_wrappable(base: AlgorithmEntry) -> str | None:
    if base.base:
        return "it has adapters already"
    if base.trainer not in (None, "update", "gradient"):
        return f"its step is that of the trainer {base.trainer!r}, not its own update"
    return base.not_wrappable
