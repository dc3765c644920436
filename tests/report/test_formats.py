import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from domainbed_icrm.report.formats import spreadsheet_text
from tests.report.sweeps import arguments, collect, record, tidy, write_job

NAME = "=1+1|<b>$x^2_{&}#%\\input{no}~`é中\n\x1b"


@pytest.fixture
def sweep(tmp_path):
    for algorithm in (NAME, "[ERM]", "*ICRM_Mix"):
        args = arguments(algorithm, NAME)
        write_job(tmp_path, record(args, environments=[*"abv", NAME, "-90%"], n_steps=5))
    return tmp_path


def test_csv_is_only_the_table_and_holds_no_formula(sweep):
    header = collect(sweep, "--format", "csv").ok().out.splitlines()[0]
    assert header == "dataset,algorithm,selection,test_env,metric,context,mean,stderr,n_trials"
    quoted = "'" + NAME[:-2] + "  "
    assert {row["dataset"] for row in tidy(sweep)} == {quoted}
    assert {row["test_env"] for row in tidy(sweep, metric="env")} == {quoted, "-90%"}


@given(st.text(alphabet="=+-@ \t\r1.%a("))
def test_a_spreadsheet_meets_text_or_a_number(name):
    cell = spreadsheet_text(name).strip()
    assert not cell.startswith(tuple("=+-@")) or float(cell.removesuffix("%")) is not None


def test_markdown_keeps_its_columns(sweep):
    out = collect(sweep, "--format", "markdown").ok().out
    assert not re.search(r"(?<!\\)[<$]|\x1b", out)
    tables = [block.splitlines() for block in out.split("\n\n") if block.startswith("|")]
    assert len(tables) == 4
    for lines in tables:
        assert len({len(re.findall(r"(?<!\\)\|", line)) for line in lines}) == 1


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(sweep):
    assert collect(sweep, "--latex").ok().out == (sweep / "results.tex").read_text()
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "results.tex"]
    done = subprocess.run(command, cwd=sweep, input=b"", capture_output=True, timeout=300)
    assert done.returncode == 0, done.stdout.decode(errors="replace")


def test_the_copy_in_the_folder_is_optional(sweep):
    printed = collect(sweep).ok().out
    assert printed == (sweep / "results.txt").read_text()
    assert "\x1b" not in printed
    (sweep / "results.txt").unlink()
    (sweep / "results.txt").mkdir()
    again = collect(sweep).ok()
    assert again.out == printed
    assert "only printed" in again.err
