"""A frame, a CSV file, a Parquet file and arrays with one content are one dataset."""

import io
import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat

from domainbed_icrm import Domains, UserError
from tests.data.layouts import put
from tests.helpers import cli
from tests.noise import accuracy, fit, noise, of_csv, of_frame

pytest.importorskip("pyarrow")


def content(data):
    dataset = data.dataset
    environments = [
        (
            env.name,
            env.role,
            env.ordered,
            env.labels.tolist(),
            env.load(np.arange(len(env))).tolist(),
        )
        for env in dataset
    ]
    return dataset.class_names, environments


def every_route(frame, folder, categorical=(), **options):
    """Functions, so that each may refuse."""
    frame.to_csv(folder / "t.csv", index=False)
    frame.to_parquet(folder / "t.parquet")
    keys = [frame.get(name) for name in ("label", "domain", "split", "order")]
    x = frame.drop(columns=[key.name for key in keys if key is not None])
    options |= {} if "split" in frame else {"test": frame.domain.iloc[-1]}
    positions = [list(x).index(name) for name in categorical]
    columns = [None if key is None else key.to_numpy() for key in keys]
    return [
        lambda: Domains.from_frame(frame, "label", "domain", categorical=categorical, **options),
        *(
            lambda name=name: Domains.from_name(
                "TableDomains", folder / name, categorical_columns=list(categorical), **options
            )
            for name in ("t.csv", "t.parquet")
        ),
        lambda: Domains.from_arrays(x.to_numpy(), *columns, categorical=positions, **options),
    ]


COLUMNS = {
    "measured": lambda rng, n: rng.normal(1e4, 30, n).round(3),
    "counts": lambda rng, n: rng.poisson(3, n),
    "gaps": lambda rng, n: np.where(rng.random(n) < 0.2, np.nan, rng.random(n).round(5)),
    "missing codes": lambda rng, n: np.where(rng.random(n) < 0.1, -9999, rng.random(n).round(5)),
    "truths": lambda rng, n: rng.random(n) < 0.5,
    "words": lambda rng, n: rng.choice(["red", " red", "None", "", "é"], n),
    "commas": lambda rng, n: rng.choice(["0,25", "1,5", "3"], n),
    "codes": lambda rng, n: rng.choice(["7", "007", "250.1", "250.10"], n),
    "numeric codes": lambda rng, n: rng.choice([1, 2, 4.5, np.nan], n),
    "dates": lambda rng, n: (
        pd.Timestamp("2023-05-01") + pd.to_timedelta(rng.integers(9999, size=n), "h")
    ),
    "row numbers": lambda rng, n: rng.permutation(n),
}
NAMES = [[0, 1, 2], [1.0, 2.0, 10.0], ["10", "9", "8.00E+00"], ["a", "b ", "ü"], [True, False]]


@given(
    st.lists(st.sampled_from(sorted(COLUMNS)), max_size=11),
    st.sampled_from(NAMES),
    st.sampled_from(NAMES),
    st.sampled_from([None, [0, 1, 2], ["Train", "val", "test "]]),
    st.sampled_from([None, "numbers", "dates"]),
    st.integers(0, 99),
)
def test_generated_tables_are_one_dataset_by_all_four_routes(
    tmp_path_factory, kinds, classes, domains, splits, order, seed
):
    rng, n, kinds = np.random.default_rng(seed), 90, ["measured", *kinds]
    frame = pd.DataFrame({f"x{i}": COLUMNS[kind](rng, n) for i, kind in enumerate(kinds)})
    frame = frame.assign(label=rng.choice(classes, n), domain=rng.choice(domains, n))
    if splits:
        frame["split"] = np.resize(splits, n)
    if order:
        days = rng.integers(60, size=n)
        frame["order"] = (
            days if order == "numbers" else np.datetime64("2024-01-01", "ns") + days.astype("m8[D]")
        )
    declared = [f"x{i}" for i, kind in enumerate(kinds) if kind in ("codes", "numeric codes")]
    found = [route() for route in every_route(frame, tmp_path_factory.getbasetemp(), declared)]
    # An order that comes beside arrays is none of their columns, so its dates are no features.
    alike = found[:3] if order == "dates" else found
    assert [content(data) for data in alike] == [content(found[0])] * len(alike)
    assert len({data.dataset.fingerprint for data in found[:3]}) == 1
    assert sum(map(len, found[0].dataset)) == n


def test_the_routes_train_one_model_and_score_it_alike(tmp_path):
    frame = noise(60)
    frame = frame.assign(f0=5e4 + 2e4 * frame.f0, f1=0.01 * (frame.f1 + 4 * frame.label))[::-1]
    np.savez(tmp_path / "a.npz", x=frame.iloc[:, :4], y=frame.label, domain=list(frame.domain))
    found = [route() for route in every_route(frame, tmp_path)]
    found.append(Domains.from_name("ArrayDomains", tmp_path / "a.npz", test="A"))
    scores = [accuracy(fit(data, envs_per_step=3, checkpoint_freq=50), data) for data in found]
    assert scores == [scores[0]] * 5
    assert scores[0] > 90


def test_a_name_with_a_space_is_the_same_domain():
    frame = noise(20)
    frame.loc[70:, "domain"] = "D "
    assert [len(env) for env in of_frame(frame).dataset if env.role == "test"] == [20]


def relabelled(*names):
    return lambda frame: frame.assign(label=np.resize(names, len(frame)))


@pytest.mark.parametrize(
    ("change", "words", "option", "classes"),
    [
        (relabelled("cat", "dog", "NA"), "really called 'NA'", {"missing_labels": "keep"}, 3),
        (relabelled("cat", "dog", "NaN"), "really called 'NaN'", {"missing_labels": "drop"}, 2),
        (relabelled("cat", "dog", "?"), "missing_labels", {"missing_labels": "drop"}, 2),
        (relabelled(0, 1, np.nan), "label is missing", {"missing_labels": "drop"}, 2),
        (
            lambda f: f.assign(label=f.label.mask(f.index > 150, -1)),
            "really called '-1'",
            {"missing_labels": "drop"},
            2,
        ),
        (
            lambda f: f.assign(domain=f.domain.replace("B", "unknown")),
            "the domain is missing, or",
            {"missing_labels": "keep"},
            2,
        ),
        (relabelled(*np.arange(13) / 2), "measurements.*classes", {"task": "classification"}, 13),
        (relabelled(*range(1, 71)), "scores.*classes", {"task": "classification"}, 70),
        (
            lambda f: f.assign(label=(12 + 6 * f.f0).clip(0, 24).round()),
            "scores.*classes",
            {"task": "classification"},
            24,
        ),
    ],
)
def test_a_label_with_two_readings_is_refused_until_an_option_says_which(
    tmp_path, change, words, option, classes
):
    frame = change(noise(40))
    for route in every_route(frame, tmp_path):
        with pytest.raises(UserError, match=words):
            route()
    found = [content(route()) for route in every_route(frame, tmp_path, **option)]
    assert found == [found[0]] * 4
    assert len(found[0][0]) == classes


@pytest.mark.parametrize("names", [(-1, 1), (-1, 0, 1), ("+", "-"), range(62), range(1, 27)])
def test_usual_classes_need_no_option(names):
    assert of_frame(relabelled(*names)(noise())).dataset.num_classes == len(names)


def test_two_spellings_of_a_class_are_refused_in_a_frame_too():
    frame = noise(20).replace({"label": {0: "cat", 1: "dog"}})
    with pytest.raises(UserError, match="'Dog' and 'dog'"):
        of_frame(frame.assign(label=frame.label.mask(frame.domain == "B", "Dog")))


def test_a_y_beside_a_target_is_refused_with_both_names(tmp_path):
    frame = noise(20).rename(columns={"label": "target"}).assign(y=[0, 1, 2, 3] * 20)
    with pytest.raises(UserError, match="'y' and 'target'"):
        of_csv(frame, tmp_path)
    assert of_csv(frame, tmp_path, label_column="target").dataset.num_classes == 2


def test_signals_with_more_channels_than_readings_must_say_which_way_round_they_are():
    x, y, domain = (
        np.random.default_rng(0).normal(size=(40, 64, 3)),
        [0, 1] * 20,
        [0] * 20 + [1] * 20,
    )
    with pytest.raises(UserError, match="64 channels or 3"):
        Domains.from_arrays(x, y, domain)
    last = Domains.from_arrays(x, y, domain, test=1, channels_last=True)
    first = Domains.from_arrays(x.transpose(0, 2, 1), y, domain, test=1)
    assert last.dataset.input_shape == first.dataset.input_shape == (3, 64)
    assert (
        fit(last, steps=2)
        .predict(x)
        .allclose(fit(first, steps=2).predict(x.transpose(0, 2, 1)), atol=1e-5)
    )


def test_labels_whose_index_is_in_another_order_are_refused():
    frame = noise(10)
    with pytest.raises(UserError, match="by index or by position"):
        Domains.from_arrays(frame[["f0"]], frame.label[::-1], frame.domain)


ROWS = "\n".join(f"{40 + i}.0,1.0,{i % 3}.5,{i % 2}" for i in range(30))


def matlab():
    savemat(file := io.BytesIO(), {"fts": np.eye(4)})
    return file.getvalue()


def overstated():
    header, file = io.BytesIO(), io.BytesIO()
    about = {"descr": "<f8", "fortran_order": False, "shape": (10**7, 10**6)}
    np.lib.format.write_array_header_1_0(header, about)
    with zipfile.ZipFile(file, "w") as archive:
        for name in ("x", "y", "domain"):
            archive.writestr(f"{name}.npy", header.getvalue())
    return file.getvalue()


@pytest.mark.parametrize(
    ("dataset", "make", "words"),
    [
        ("TableDomains", lambda: ROWS, "no header"),
        (
            "TableDomains",
            lambda: f"% Vowels\n@relation t\n@attribute a real\n@data\n{ROWS}",
            "ARFF",
        ),
        ("TableDomains", lambda: "1 1:0.5 2:7.1\n2 1:0.3 2:6.2\n" * 9, "libsvm"),
        ("TextDomains", lambda: '{"text": "a", "label": 1, "domain": 2}\n' * 3, "read_json"),
        ("TableDomains", matlab, "loadmat"),
        ("TableDomains", lambda: b"$FL2@(#) SPSS DATA FILE\0\0\2\0", "read_spss"),
        ("TableDomains", lambda: b"<stata_dta><header>\0", "read_stata"),
        ("TableDomains", lambda: b"ARROW1\0\0\xff\xff", "what Python has read"),
        ("ArrayDomains", matlab, "loadmat"),
        ("ArrayDomains", overstated, "Cannot read"),
    ],
)
def test_another_kind_of_file_is_named_with_the_way_on(tmp_path, dataset, make, words):
    cli("prepare", dataset, "--data_dir", put(tmp_path / "file", make())).refused(words)


def test_half_of_a_surrogate_pair_is_refused_with_its_row():
    with pytest.raises(UserError, match="row 1, holds the lone surrogate"):
        Domains.from_texts(["good", "cut \ud83d"], [0, 1], [0, 1])


def test_a_spreadsheets_numbers_name_domains(tmp_path):
    rows = [f"{i % 3 + 7}.00E+00,{i % 2}.00E+00,{i * i % 17}" for i in range(60)]
    path = put(tmp_path / "t.csv", "\n".join(["domain,label,f", *rows]))
    dataset = Domains.from_name("TableDomains", path, test_domains=[8]).dataset
    assert (dataset.ENVIRONMENTS, dataset.class_names) == (["7", "9", "8"], ["0", "1"])


@pytest.mark.parametrize("start", ["/home/ada/data", "C:\\Users\\ada\\data"])
@pytest.mark.parametrize("layout", ["lists", "table"])
def test_another_machines_paths_find_the_images_beside_the_list(tmp_path, start, layout):
    rows = [(domain, i) for domain in ("one", "two") for i in range(4)]
    for number, (domain, i) in enumerate(rows):
        (tmp_path / domain).mkdir(exist_ok=True)
        Image.new("L", (8, 8), number).save(tmp_path / domain / f"{i}.png")
    for domain in ("one", "two") * (layout == "lists"):
        put(
            tmp_path / f"{domain}.txt",
            "".join(f"{start}/{domain}/{i}.png {i % 2}\n" for i in range(4)),
        )
    lines = [f"{start}/{domain}/{i}.png,{i % 2},{domain}\n" for domain, i in rows]
    put(tmp_path / "all.csv", "path,label,domain\n" + "".join(lines))
    dataset = Domains.from_folder(tmp_path, layout=layout).dataset
    assert [env.picture(i).getpixel((0, 0))[0] for env in dataset for i in range(4)] == [*range(8)]


def test_a_small_file_takes_little_memory(tmp_path):
    of_csv(noise(25), tmp_path)  # Imports take memory too.
    tracemalloc.start()
    try:
        of_csv(noise(25), tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("workers", [257, -1, 1.5])
def test_workers_have_one_limit_in_python_and_in_commands(workers):
    with pytest.raises(UserError, match=r"workers must be .* 256"):
        fit(of_frame(noise(10)), steps=1, workers=workers)


def test_an_unknown_option_is_refused_with_the_nearest():
    with pytest.raises(UserError, match="'standardize'"):
        of_frame(noise(10), standardise=False)
    assert of_frame(noise(10), standardize=False).source.options == {"standardize": False}
