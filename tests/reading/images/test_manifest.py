import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import domainbed_icrm as icrm
from domainbed_icrm import UserError
from domainbed_icrm.reading.names import NO_VALUE
from tests.data.layouts import manifest_rows, open_dataset, put
from tests.helpers import cli

CLEAN = "path,label,domain\na/1.png,café,north\nb/2.png,thé,south\n"
ROWS = [("a/1.png", "café", "north"), ("b/2.png", "thé", "south")]
SAVED = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "code page": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("é", "e\u0301"),
    "header case": CLEAN.replace("path,label,domain", "File Name, CLASS ,Domain"),
    "blank rows": "\n" + CLEAN.replace("\n", "\r\n,,\r\n\r\n"),
    "old Mac lines": CLEAN.replace("\n", "\r"),
    "title": "Survey, 2024; by domain\nsep=,\n" + CLEAN,
    "backslashes": CLEAN.replace("a/", ".\\a\\"),
    "joined files": CLEAN.replace("north\n", "north\npath,label,domain\n"),
    "index column": ",path,label,domain\n0,b/2.png,thé,south\n1,a/1.png,café,north\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_read_as_the_clean_one(tmp_path, form):
    assert manifest_rows(put(tmp_path / "m.csv", SAVED[form])) == ROWS


def with_order(*values):
    rows = (f"{i}.png;a;b;{value}\n" for i, value in enumerate(values))
    return "path;label;domain;order\n" + "".join(rows)


@pytest.mark.parametrize(
    "values",
    [
        ("10", "2", "9"),
        ("1,5", "-3", "1,25"),
        ("2024/02/01", "2023-12-31 23:59", "2024-01-02T00:00:00"),
        ("1700000000000000003", "1700000000000000001", "1700000000000000002"),
    ],
)
def test_order_is_by_value(tmp_path, values):
    for number in range(3):
        put(tmp_path / f"{number}.png")
    (env,) = open_dataset("ImageDomains", put(tmp_path / "m.csv", with_order(*values)))
    assert env.ordered
    assert env.paths.tolist() == [b"1.png", b"2.png", b"0.png"]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "empty file"),
        ("path,label,domain\n", "no rows"),
        ("path,label,site\na,b,c\n", "'site'. Add or rename: domain"),
        ("path,label,label,domain\na,b,c,d\n", "two label columns"),
        (CLEAN + "c.png,,north\n", "row 4: the label is missing"),
        (CLEAN + "c.png,#N/A,north\n", "row 4: the label is missing"),
        (CLEAN + "c.png,x,#DIV/0!\n", "row 4: the domain is missing"),
        (CLEAN + "c,d.png,x,north\n", "row 4 has more cells"),
        (CLEAN + "a\\1.png,x,south\n", "row 4: a/1.png is also in .*row 2"),
        (CLEAN + 'c.png,x,"north\nd.png,x,south\n', "quote left open"),
        (CLEAN + 'c.png,x,"north\nd.png,x,south"\n', "row 4.*several lines"),
        (CLEAN + ",x,north\n", "row 4: the path is empty"),
        ("path,label,domain,split\na,b,c,holdout\n", "train, val or test, not 'holdout'"),
        (with_order("01/02/2024"), "row 2: the order holds '01/02/2024'"),
        (with_order("999", "1.000"), "row 3.*thousands"),
        (with_order("1", "2024-01-01"), "mixture"),
        (b"PK\x03\x04\0", "Save it as CSV"),
        (CLEAN.encode("utf-16-le"), "UTF-8"),
    ],
)
def test_a_bad_manifest_names_the_cause(tmp_path, content, words):
    with pytest.raises(UserError, match=words):
        open_dataset("ImageDomains", put(tmp_path / "m.csv", content))


names = st.text('abÉß猫 ,;|"0', min_size=1, max_size=6).map(lambda text: " ".join(text.split()))
names = names.filter(lambda text: not NO_VALUE.fullmatch(text))


@given(
    st.dictionaries(names, st.tuples(names, names), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_csv_writes_is_read_back(tmp_path_factory, table, delimiter, encoding):
    rows = [(path, *values) for path, values in table.items()]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("path", "label", "domain"), *rows])
    path = put(tmp_path_factory.getbasetemp() / "written.csv", text.getvalue().encode(encoding))
    assert manifest_rows(path) == sorted(rows)


@given(st.binary(max_size=30) | st.text('a1,;"\n\r.', max_size=30).map(str.encode))
def test_any_bytes_give_whole_rows_or_a_message(tmp_path_factory, tail):
    path = put(tmp_path_factory.getbasetemp() / "any.csv", b"path,label,domain,order\n" + tail)
    try:
        outcome = all(row[0] for row in manifest_rows(path))
    except UserError as error:
        outcome = str(path) in str(error)
    assert outcome


@pytest.mark.parametrize("encoding", ["cp1251", "koi8-r", "utf-16-le", "utf-8-sig"])
def test_the_encoding_option_reads_what_the_usual_ones_cannot(tmp_path, encoding):
    for name in "ab":
        put(tmp_path / f"{name}.png")
    text = "path,label,domain\na.png,кот,день\nb.png,пёс,ночь\n"
    path = put(tmp_path / "list.csv", text.encode(encoding))
    assert open_dataset("ImageDomains", path, encoding=encoding).class_names == ["кот", "пёс"]
    assert icrm.Domains.from_folder(path, encoding=encoding).dataset.ENVIRONMENTS == [
        "день",
        "ночь",
    ]
    option = f'{{"encoding": "{encoding}"}}'
    assert (
        "ночь" in cli("prepare", "ImageDomains", "--data_dir", path, "--hparams", option).ok().out
    )
    for wrong, words in (
        ("ascii", "name its encoding"),
        ("cp125", "unknown encoding"),
        ("hex", "text"),
    ):
        with pytest.raises(UserError, match=words):
            open_dataset("ImageDomains", path, encoding=wrong)
