"""What must agree for runs to be pooled, and the labels that tell the rest apart."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from domainbed_icrm import registry
from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.jobs.args import STORED
from domainbed_icrm.report.runs import Run, chosen_hparams, plain_number
from domainbed_icrm.storage import migrate

#: Names and values as text, in the order in which a label prefers them.
Facets = tuple[tuple[str, str], ...]

DEFAULT, OURS = "default", "domainbed-icrm"
_FLAGS = {
    "steps": None,
    "task": "domain_generalization",
    "holdout_fraction": 0.2,
    "uda_holdout_fraction": 0,
}
_RECORDED = ("preset", "backbone", "precision", "n_steps", "host")


class ScoredMethod(NamedTuple):
    """What was scored, and how."""

    algorithm: str
    #: The algorithm that trained the weights, if it is another.
    weights_of: str | None = None
    form: str = "protocol"
    other_context: bool = False
    scenario: str | None = None

    def name(self, beside: Iterable["ScoredMethod"]) -> str:
        """The plain name where that is true and unique among `beside`."""
        sources = {other.weights_of for other in beside if other.algorithm == self.algorithm}
        is_usual = len(sources) == 1 and self.weights_of in (BASELINE, registry.built_in(BASELINE))
        qualifiers = {
            f"on {self.weights_of}": self.weights_of and not is_usual,
            f"{self.form} form": self.form != "protocol",
            "other environment's context": self.other_context,
            str(self.scenario): self.scenario,
        }
        said = ", ".join(text for text, applies in qualifiers.items() if applies)
        return f"{self.algorithm} ({said})" if said else self.algorithm


class Setup(NamedTuple):
    method: ScoredMethod
    #: What the user asked for. Every job has it, even one with no record.
    asked: Facets
    #: What this package's records add. Empty for the host's records.
    recorded: Facets

    @property
    def facets(self) -> dict[str, str]:
        asked = dict(self.asked)
        # A recorded value only repeats the hyperparameter that set it, except under "auto".
        recorded = {k if asked.get(k, v) == v else f"{k} used": v for k, v in self.recorded}
        return asked | (recorded or {"run by": "DomainBed"})

    def without(self, *names: str) -> "Setup":
        asked = tuple(facet for facet in self.asked if facet[0] not in names)
        recorded = tuple(facet for facet in self.recorded if facet[0] not in names)
        return Setup(self.method, asked, recorded)


def setup_of(run: Run) -> Setup:
    name, evaluation = run.args["algorithm"], run.evaluation
    trained_as = evaluation.get("trained_as", name)
    method = ScoredMethod(
        name,
        trained_as if trained_as != name else None,
        run.details.get("form", "protocol") if run.details.get("uses_context") else "protocol",
        evaluation.get("context_from") == "other",
        evaluation.get("scenario"),
    )
    chosen = sorted(chosen_hparams(run.args).items(), key=lambda kv: (kv[0] != "preset", kv[0]))
    flags = [(f"--{k}", run.args[k]) for k, v in _FLAGS.items() if run.args.get(k, v) != v]
    flags += [(f"--{name}", run.args[name]) for name in run.fork_args]
    overrides = [(f"evaluated {k}", v) for k, v in sorted(evaluation.get("overrides", {}).items())]
    if evaluation and "by_default" in run.search:
        overrides.append(("searched settings", "its own"))
    elif evaluation and run.search:
        overrides += [(f"searched {k}", v) for k, v in sorted(run.search["grid"].items())]
    recorded = {key: run.details.get(key) for key in _RECORDED} if run.details else {}
    if "pilot" in run.details:  # Each job has stopped where its own pilot did.
        recorded["n_steps"] = run.hparams.get("steps")
    if chosen_by := run.details.get("selection"):
        recorded["select_by"] = chosen_by["metric"]
    recorded |= migrate.rules((run.trained or run).hparams)
    recorded |= (run.trained or run).version if run.details else {}
    return Setup(method, as_text([*chosen, *flags, *overrides]), as_text(recorded.items()))


def as_text(pairs: Iterable[tuple[str, Any]]) -> Facets:
    return tuple(
        (name, value if isinstance(value, str) else json.dumps(value, sort_keys=True))
        for name, value in pairs
    )


def fixed_hparams(runs: Iterable[Run]) -> dict[str, str]:
    """The values that all of `runs` trained with, whether asked for or by default."""
    fixed = sorted(shared_items([run.hparams for run in runs if run.checkpoints]).items())
    return dict(as_text((k, plain_number(v) if type(v) is float else v) for k, v in fixed))


def shared_items(mappings: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    first, *others = mappings or [{}]
    return {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}


def natural(label: str) -> list[tuple[float, str]]:
    """A sort key under which 5 comes before 10, and 1e-05 before 0.001."""
    parts = re.split(r"((?<=[=\s\[])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?=[],\s]))", label)
    return [(float(part), "") if i % 2 else (0, part) for i, part in enumerate(parts)]


def labels_of(pools: Mapping[Setup, Iterable[Run]]) -> dict[Setup, str]:
    methods = {setup.method for setup in pools}
    names = [setup.method.name(methods) for setup in pools]
    labels = distinct_labels(names, [setup.facets for setup in pools], list(pools.values()))
    return dict(zip(pools, labels, strict=True))


def distinct_labels(
    names: Sequence[str], facets: Sequence[Mapping[str, str]], runs: Sequence[Iterable[Run]] = ()
) -> list[str]:
    """`names`, with just enough `[facet=value]` on those that occur more than once.

    A facet that only spells out what all their `runs` had anyway explains nothing, so it is last.
    """
    labels = list(names)
    for name in [name for name, count in Counter(names).items() if count > 1]:
        places = [i for i, other in enumerate(names) if other == name]
        said: list[tuple[str, ...]] = [() for _ in places]
        keys = dict.fromkeys(key for i in places for key in facets[i])
        alike = set(shared_items([fixed_hparams(runs[i]) for i in places if runs]))
        alike -= set(_RECORDED)  # What was used may differ, as under "auto".
        for key in sorted(keys, key=lambda key: (key != "run by", key in alike)):
            absent = OURS if key == "run by" else DEFAULT
            values = [f"{key}={facets[i].get(key, absent)}" for i in places]
            longer = [(*so_far, value) for so_far, value in zip(said, values, strict=True)]
            if len(set(longer)) > len(set(said)):
                said = longer
        for position, (i, parts) in enumerate(zip(places, said, strict=True)):
            number = [f"#{position + 1}"] if said.count(parts) > 1 else []
            labels[i] = f"{name} [{', '.join([*parts, *number])}]"
    return labels


UNDERSTOOD = frozenset({*STORED, "val_envs"})


def account_for_fork_args(runs: Sequence[Run], warn: Callable[[str], None]) -> None:
    """Warn of them. Where they are all that tells two jobs apart, they make separate rows."""
    unknown = sorted({name for run in runs for name in run.args.keys() - UNDERSTOOD})
    if not unknown:
        return
    alike = defaultdict(list)
    for run in runs:
        job = (run.trial, run.draw, *run.test_envs)
        alike[run.args["dataset"], run.data, setup_of(run), job].append(run)
    telling = [name for name in unknown if any(_varies(name, twins) for twins in alike.values())]
    for run in runs:
        run.fork_args = tuple(name for name in telling if name in run.args)
    warning = (
        f"The records have arguments that domainbed-icrm does not understand: {_flags(unknown)}. "
        "If they change the splits or the selection, use the fork's own collect_results."
    )
    if pooled := [name for name in unknown if name not in telling and _varies(name, runs)]:
        warning += f" Jobs that differ in {_flags(pooled)} are pooled."
    warn(warning)


def _varies(name: str, runs: Sequence[Run]) -> bool:
    return len({json.dumps(run.args.get(name), sort_keys=True) for run in runs}) > 1


def _flags(names: Sequence[str]) -> str:
    return ", ".join(f"--{name}" for name in names)


def assign_versions(runs: Sequence[Run], *, pool_code: bool) -> None:
    """Give equal `version`s to runs that differ in nothing but commits that changed no code."""
    alike = defaultdict(list)
    for run in runs:
        if run.details and not run.trained:
            alike[run.args["dataset"], run.data, setup_of(run).without("host")].append(run)
    for group in alike.values():
        by_code = defaultdict(list)
        for run, code in zip(group, codes_of(group), strict=True):
            by_code[() if pool_code else code].append(run)
        for code, members in by_code.items():
            version = {"host": " ".join(sorted({run.details["host"] or "null" for run in members}))}
            if len(by_code) > 1 and any(run.origins for run in members):
                version["code"] = "+".join(code)
            for run in members:
                run.version = version


def codes_of(runs: Sequence[Run]) -> list[tuple[str, ...]]:
    """The digests of the code that each run ran: several, if it changed before a resume."""
    # Between releases our code changes and its results do not. Within one release, it was edited.
    builds = {(run.details["version"], o["own_code"]) for run in runs for o in run.origins}
    edited = len(builds) > len(dict(builds))
    codes, of_commit = {}, defaultdict(set)
    for run in runs:
        digests = [f"{o['code']}/{o['own_code']}" if edited else o["code"] for o in run.origins]
        codes[run] = tuple(dict.fromkeys(digests))
        if digests and not any(origin["host_edited"] for origin in run.origins):
            of_commit[run.details["host"]].add(codes[run])
    # A run without a digest joins those that ran its commit unedited.
    for run in [run for run in runs if not run.origins]:
        known = of_commit[run.details["host"]]
        codes[run] = min(known) if len(known) == 1 else (f"at {run.details['host']}",)
    return list(codes.values())
