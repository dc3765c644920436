"""The script that fills docs/results.md from its commands."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import results_page
from domainbed_icrm.report.formats import CSV_COLUMNS
from tests.helpers import records, train

TABLE = "| Method | Worst at 4 | Paper |\n| --- | --- | --- |\n| ERM | stale | 12.3 |\n"


def collected(*lines):
    rows = (f"D,{name},validation,,{metric},4,{mean},0.25,{n}" for name, metric, mean, n in lines)
    return "\n".join([",".join(CSV_COLUMNS), *rows])


@pytest.mark.slow
def test_a_stale_table_fails_the_check_and_is_filled_from_the_commands(tmp_path):
    worst = []
    for trial in range(3):
        train(
            tmp_path / f"out/{trial}", "ERM", "GaussianShift", "--trial_seed", trial, steps=1
        ).ok()
        (record,) = records(tmp_path / f"out/{trial}")
        worst.append(min(by_size[1] for by_size in record["icrm"]["context_acc"].values()))
    commands = "echo new > out/report/a.png\necho noise\n"
    commands += "domainbed-icrm collect --input_dir out --format csv\n"
    text = (
        f"```console\nfalse\n```\n\n```console\n{commands}```\n\nWords.\n\n{TABLE}\n![A](a.png)\n"
    )
    (tmp_path / "out/report").mkdir()
    (page := tmp_path / "page.md").write_text(text)
    flags = ["--work_dir", str(tmp_path), "--page", str(page)]

    assert results_page.main([*flags, "--check"]) == 1
    assert page.read_text() == text
    assert results_page.main(flags) == 0
    before, after = text.split("stale")
    assert page.read_text().startswith(f"{before}{100 * sum(worst) / 3:.1f} ± ")
    assert page.read_text().endswith(after)
    assert (tmp_path / "a.png").read_text() == "new\n"
    assert results_page.main([*flags, "--check"]) == 0


def test_a_failing_command_stops_it_even_if_the_last_one_works(tmp_path):
    with pytest.raises(SystemExit, match="failed"):
        results_page.run("false\necho table\n", tmp_path)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([("ERM", "worst", 50, 2)], "2 trials"),
        ([("ERM", "worst", 50, 3), ("ICRM", "worst", 40, 3)], "both have: ICRM"),
        ([], "both have: ERM"),
        ([("ERM", "avg", 50, 3)], "no 'Worst at 4'"),
        ([("ERM", "worst", 50, 3), ("ERM", "worst", 60, 3)], "several values"),
    ],
)
def test_results_that_do_not_fit_the_table_are_refused(lines, cause):
    with pytest.raises(SystemExit, match=cause):
        results_page.filled(TABLE, results_page.measured(collected(*lines)))


def test_a_scenarios_rows_become_columns_of_their_method():
    table = "| Method | Average at 4 | `mixed` at 4 |\n| --- | --- | --- |\n| ERM | | |\n"
    lines = [("ERM", "avg", 50, 3), ("ERM (mixed:share=0.5)", "avg", 40, 3)]
    cells = results_page.measured(collected(*lines, ("ERM (mixed:share=0.5)", "worst", 30, 3)))
    assert results_page.filled(table, cells).endswith("| ERM | 50.0 ± 0.2 | 40.0 ± 0.2 |\n")


def test_a_grids_row_keeps_its_settings_and_one_shift_does_not_stand_for_all():
    lines = collected(("ERM (mixed:share=0.5) [lr=1]", "avg", 40, 3), ("ERM [lr=1]", "hm", 60, 3))
    cells = results_page.measured(lines + "\nD,ERM [lr=1],validation,0.1,hm,4,20,0.25,3")
    assert cells == {"ERM [lr=1]": {"`mixed` at 4": "40.0 ± 0.2", "Harmonic mean": "60.0 ± 0.2"}}


@given(st.floats(0, 100))
def test_filling_changes_only_the_measured_cell_and_only_once(mean):
    cells = results_page.measured(collected(("ERM", "worst", mean, 3)))
    table = results_page.filled(TABLE, cells)
    assert table == TABLE.replace("stale", f"{mean:.1f} ± 0.2")
    assert results_page.filled(table, cells) == table


def test_every_table_of_the_manuals_page_has_commands_that_end_in_a_csv():
    page = results_page.PAGE.read_text(encoding="utf-8")
    experiments = results_page.EXPERIMENT.findall(page)
    assert len(experiments) == page.count("| Method |") > 0
    assert all(commands.endswith("--format csv\n") for commands, _ in experiments)
    assert all(" ± " in row for _, table in experiments for row in table.splitlines()[2:])
