"""Which runs of one method ran the same code. A commit says too much, and too little."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from domainbed_icrm.errors import listing
from domainbed_icrm.report.read.runs import Run
from domainbed_icrm.report.select.grouping import Row
from domainbed_icrm.report.select.setups import Setup, setup_of


def assign_versions(runs: Sequence[Run], pool_code: bool) -> None:
    """Give equal `version`s to runs that differ in nothing but commits that changed no code."""
    alike = defaultdict(list)
    for run in runs:
        if run.details and not run.trained:
            alike[run.args["dataset"], run.data, _without_version(setup_of(run))].append(run)
    for group in alike.values():
        by_code = defaultdict(list)
        for run, code in zip(group, _codes(group), strict=True):
            by_code[None if pool_code else code].append(run)
        for shared, members in by_code.items():
            commits = sorted({str(run.details.get("host") or "null") for run in members})
            version = {"host": " ".join(commits)}
            if len(by_code) > 1 and any(run.origins for run in members):
                version["code"] = str(shared)
            for run in members:
                run.version = dict(version)


def _without_version(setup: Setup) -> Setup:
    return setup._replace(recorded=tuple(f for f in setup.recorded if f[0] not in ("host", "code")))


def _codes(runs: Sequence[Run]) -> list[str]:
    # Between releases our code changes and its results do not. Within one release, it was edited.
    by_release: dict[object, set[str]] = defaultdict(set)
    for run in runs:
        by_release[run.details.get("version")] |= {origin["own_code"] for origin in run.origins}
    edited = any(len(codes) > 1 for codes in by_release.values())

    def recorded(run: Run) -> str:
        codes = (origin["code"] + f"/{origin['own_code']}" * edited for origin in run.origins)
        return "+".join(dict.fromkeys(codes))

    # Version 0.1 recorded only the commit, so its runs join those that ran that commit unedited.
    of_commit = defaultdict(set)
    for run in runs:
        if run.origins and not any(origin["host_edited"] for origin in run.origins):
            of_commit[run.details.get("host")].add(recorded(run))

    def inferred(commit: str | None) -> str:
        return min(of_commit[commit]) if len(of_commit[commit]) == 1 else f"at {commit}"

    return [recorded(run) or inferred(run.details.get("host")) for run in runs]


def version_notes(rows: Sequence[Row]) -> Iterator[str]:
    trained = {row: [r for r in row.runs if r.details and not r.trained] for row in rows}
    origins = {row: [o for run in runs for o in run.origins] for row, runs in trained.items()}
    statements = {
        "run with uncommitted edits in the checkout": [
            row for row in rows if any(origin["host_edited"] for origin in origins[row])
        ],
        "pooled across DomainBed commits": [
            row for row, runs in trained.items() if len({r.details.get("host") for r in runs}) > 1
        ],
        "its jobs ran different code, yet are shown as one": [
            row
            for row, runs in trained.items()
            if len(set(_codes(runs))) > 1 or any("+" in code for code in _codes(runs))
        ],
        "the same method under different code or commits; --pool_code pools them": [
            row for row in rows if trained[row] and _has_twin(row, rows)
        ],
    }
    for statement, members in statements.items():
        if members:
            yield f"{listing(row.label for row in members)}: {statement}."
    users: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for row, runs in trained.items():
        used = {pair for origin in origins[row] for pair in origin["libraries"].items()}
        used |= {("domainbed-icrm", str(run.details.get("version"))) for run in runs}
        for library, version in sorted(used):
            users[library][version].append(row.label)
    for library, by_version in users.items():
        if len(by_version) > 1:
            found = ", ".join(f"{v} ({listing(labels, 3)})" for v, labels in by_version.items())
            yield f"The jobs ran with different versions of {library}: {found}."


def _has_twin(row: Row, rows: Sequence[Row]) -> bool:
    return sum(_without_version(other.setup) == _without_version(row.setup) for other in rows) > 1
