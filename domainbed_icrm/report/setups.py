"""What must agree for runs to be pooled, and the labels that tell the rest apart."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from domainbed_icrm.algorithms import BASELINE
from domainbed_icrm.core import registry
from domainbed_icrm.jobs.args import STORED
from domainbed_icrm.report.runs import Run, chosen_hparams, plain_number

#: Names and values as text, in the order in which a label prefers them.
Facets = tuple[tuple[str, str], ...]

DEFAULT = "default"
_FLAGS = {
    "steps": None,
    "task": "domain_generalization",
    "holdout_fraction": 0.2,
    "uda_holdout_fraction": 0,
}
_RECORDED = ("preset", "backbone", "precision", "n_steps", "host")


class Method(NamedTuple):
    """What was scored, and how."""

    algorithm: str
    #: The algorithm that trained the weights, if it is another.
    weights_of: str | None
    form: str
    other_context: bool
    scenario: str | None = None


class Setup(NamedTuple):
    method: Method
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


def setup_of(run: Run) -> Setup:
    name, evaluation = run.args["algorithm"], run.evaluation
    trained_as = evaluation.get("trained_as", name)
    method = Method(
        name,
        trained_as if trained_as != name else None,
        str(run.details.get("form", "protocol")),
        evaluation.get("context_from") == "other",
        evaluation.get("scenario"),
    )
    chosen = sorted(chosen_hparams(run.args).items(), key=lambda kv: (kv[0] != "preset", kv[0]))
    flags = [(f"--{k}", run.args[k]) for k, v in _FLAGS.items() if run.args.get(k, v) != v]
    flags += [(f"--{name}", run.args[name]) for name in run.telling_args]
    overrides = [(f"evaluated {k}", v) for k, v in sorted(evaluation.get("overrides", {}).items())]
    if (search := evaluation.get("search")) and "by_default" in search:
        overrides.append(("searched settings", "its own"))
    elif search:
        overrides += [
            (f"searched {name}", values) for name, values in sorted(search["grid"].items())
        ]
    recorded = {key: run.details.get(key) for key in _RECORDED} if run.details else {}
    if "pilot" in run.details:  # Each job has stopped where its own pilot did.
        recorded["n_steps"] = run.hparams.get("steps")
    if chosen_by := run.details.get("selection"):
        recorded["select_by"] = chosen_by["metric"]
    # A user's data and the test-time methods gave other numbers in format 1.
    own = (run.trained or run).hparams
    if own.get("job_format", 1) > 1 and own.keys() & {"drop_copies", "adapter_search"}:
        recorded["job_format"] = own["job_format"]
    recorded |= (run.trained or run).version if run.details else {}
    return Setup(method, as_text([*chosen, *flags, *overrides]), as_text(recorded.items()))


def as_text(pairs: Iterable[tuple[str, Any]]) -> Facets:
    return tuple(
        (name, value if isinstance(value, str) else json.dumps(value, sort_keys=True))
        for name, value in pairs
    )


def fixed_hparams(runs: Iterable[Run]) -> dict[str, str]:
    """The values that all of `runs` trained with, whether asked for or by default."""
    first, *others = [run.hparams for run in runs if run.checkpoints] or [{}]
    fixed = [(k, v) for k, v in first.items() if all(other.get(k) == v for other in others)]
    return dict(as_text((k, plain_number(v) if type(v) is float else v) for k, v in sorted(fixed)))


def natural(label: str) -> list[tuple[float, str]]:
    """A sort key under which 5 comes before 10, and 1e-05 before 0.001."""
    parts = re.split(r"((?<=[=\s\[])-?\d+(?:\.\d+)?(?:e[-+]?\d+)?(?=[],\s]))", label)
    return [(float(part), "") if i % 2 else (0, part) for i, part in enumerate(parts)]


def method_name(method: Method, beside: Iterable[Method]) -> str:
    """The plain name where that is true and unique among `beside`."""
    shared = any(
        m.algorithm == method.algorithm and m.weights_of != method.weights_of for m in beside
    )
    usual = [None] if shared else [None, BASELINE, registry.built_in(BASELINE)]
    qualifiers = {
        f"on {method.weights_of}": method.weights_of not in usual,
        f"{method.form} form": method.form != "protocol",
        "other environment's context": method.other_context,
        str(method.scenario): bool(method.scenario),
    }
    said = ", ".join(text for text, applies in qualifiers.items() if applies)
    return f"{method.algorithm} ({said})" if said else method.algorithm


def distinct_labels(
    names: Sequence[str],
    facets: Sequence[Mapping[str, str]],
    runs: Sequence[Iterable[Run]] | None = None,
) -> list[str]:
    """`names`, with just enough `[facet=value]` on those that occur more than once.

    A facet that only spells out what all their `runs` had anyway explains nothing, so it is last.
    """
    labels = list(names)
    for name in [name for name, count in Counter(names).items() if count > 1]:
        places = [i for i, other in enumerate(names) if other == name]
        said: list[tuple[str, ...]] = [() for _ in places]
        keys = dict.fromkeys(key for i in places for key in facets[i])
        first, *others = (fixed_hparams(runs[i] if runs else []) for i in places)
        alike = {k for k, v in first.items() if all(other.get(k) == v for other in others)}
        alike -= set(_RECORDED)  # What was used may differ, as under "auto".
        for key in sorted(keys, key=lambda key: (key != "run by", key in alike)):
            absent = "domainbed-icrm" if key == "run by" else DEFAULT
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
        run.telling_args = tuple(name for name in telling if name in run.args)
    pooled = [name for name in unknown if name not in telling and _varies(name, runs)]
    warn(
        f"The records have arguments that domainbed-icrm does not understand: {_flags(unknown)}. "
        "If they change the splits or the selection, use the fork's own collect_results."
        + f" Jobs that differ in {_flags(pooled)} are pooled."
        * bool(pooled)
    )


def _varies(name: str, runs: Sequence[Run]) -> bool:
    return len({json.dumps(run.args.get(name), sort_keys=True) for run in runs}) > 1


def _flags(names: Sequence[str]) -> str:
    return ", ".join(f"--{name}" for name in names)
