import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from domainbed_icrm.report.gains import gains, paired_interval
from domainbed_icrm.report.results import load_results
from tests.report.sweeps import arguments, record, write_job


@pytest.mark.parametrize(("by_trial", "by_env"), [(1, 0.1), (0.1, 1), (1, 1)])
def test_the_interval_covers_a_true_gain_of_zero(by_trial, by_env):
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(150):
        noise = rng.normal(0, by_trial, (3, 1)) + rng.normal(0, by_env, (1, 6))
        low, high = paired_interval(noise, -rng.normal(0, 0.1, (3, 6)))
        covered += low <= 0 <= high
    assert 0.89 <= covered / 150 < 1


def test_with_one_environment_it_is_students_interval():
    values = np.array([1.0, 2.0, 4.0, 3.5])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert paired_interval(values[:, None], np.zeros((4, 1))) == pytest.approx(expected, abs=0.08)


@given(st.integers(0, 99), st.floats(-9, 9))
def test_the_interval_moves_with_the_differences(seed, shift):
    differences = np.random.default_rng(seed).normal(size=(3, 4))
    zeros = np.zeros((3, 4))
    expected = np.add(paired_interval(differences, zeros), shift)
    assert paired_interval(differences + shift, zeros) == pytest.approx(expected, abs=1e-6)


def verdicts(folder, n_trials, n_envs):
    """Trials and environments vary by far more than the gains, so only pairing finds them."""
    rng = np.random.default_rng(0)
    layout = {"roles": ["val"] + ["test"] * n_envs, "environments": [*"vabcde"][: n_envs + 1]}
    for trial in range(n_trials):
        base = rng.uniform(0.2, 0.8, (n_envs, 1))
        icrm = base + np.array([0.03, 0.02]) + rng.normal(0, 1e-4, (n_envs, 2))
        erm = record(
            arguments("ERM", trial=trial), test=base * [1, 1], uses_context=False, **layout
        )
        write_job(folder, erm)
        write_job(folder, record(arguments(trial=trial), test=icrm, **layout))
    return {gain.over: gain for gain in gains(load_results(folder).scores[0])}


@pytest.mark.parametrize(
    ("n_trials", "n_envs", "over_erm", "over_itself"),
    [
        (3, 5, "Better.", "Worse."),
        (2, 5, "Too few trials", "Too few trials"),
        (3, 1, "Better on this test environment; too few", "Worse on this"),
    ],
)
def test_gains_are_paired_and_say_when_there_are_too_few(
    tmp_path, n_trials, n_envs, over_erm, over_itself
):
    found = verdicts(tmp_path, n_trials, n_envs)
    assert [gain.mean for gain in found.values()] == pytest.approx([2, -1], abs=0.05)
    assert found["ERM"].verdict.startswith(over_erm)
    assert found["itself at context 0"].verdict.startswith(over_itself)
