"""What each row's training consumed."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from domainbed_icrm.catalogue import registry
from domainbed_icrm.jobs.fairness import budget_differences
from domainbed_icrm.report.read.runs import Run
from domainbed_icrm.report.select.grouping import Row


def budget_notes(rows: Sequence[Row]) -> Iterator[str]:
    # Older records name the backbone in other words, so one kind is compared at a time.
    all_measured = all("budget" in run.details for row in rows for run in _recorded(row))
    budgets = {row.label: _of_row(row, all_measured) for row in rows if _recorded(row)}
    return (f"The rows differ {difference}" for difference in budget_differences(budgets))


def _recorded(row: Row) -> list[Run]:
    return [run.trained or run for run in row.runs if run.checkpoints]


def _of_row(row: Row, all_measured: bool) -> dict[str, Any]:
    """Over all draws, since those of two methods are paired, and the choice among them is fair."""
    runs = _recorded(row)
    budgets = [run.details.get("budget") or _implied(run) for run in runs]
    sizes = [budget["examples_per_step"] for budget in budgets if budget.get("examples_per_step")]
    found = budgets[0] | {"examples_per_step": round(fmean(sizes)) if sizes else None}
    return found if all_measured else found | {"backbone": runs[0].details.get("backbone")}


def _implied(run: Run) -> dict[str, Any]:
    """For the host's records and those of version 0.1, from their hyperparameters."""
    assert run.data
    hparams, roles = run.hparams, run.data.roles
    n_train = roles.count("train") if roles else len(run.data.environments) - len(run.test_envs)
    batch_size, sampled = hparams.get("batch_size"), hparams.get("envs_per_step")
    n_envs = min(sampled, n_train) if run.details and sampled and type(sampled) is int else n_train
    wrapper = registry.wrapper_of(run.args["algorithm"]) if run.details else None
    n_batches = wrapper.n_batches if wrapper else 1
    steps, frozen = run.details.get("n_steps") or run.args.get("steps"), hparams.get("freeze_bn")
    return {
        "examples_per_step": batch_size * n_envs * n_batches if type(batch_size) is int else None,
        "steps": steps if type(steps) is int else None,
        "frozen_bn": frozen if type(frozen) is bool else None,
    }
