"""Small WILDS folders, for the real `wilds` to read. Red is the label and green the domain."""

import numpy as np

from tests.data.layouts import put, write_csv


def _folder(root, name, version):
    folder = root / f"{name}_v{version}"
    put(folder / f"RELEASE_v{version}.txt", "")
    return folder


def camelyon17(root, each=12):
    """The hospitals are interleaved. The last patch of each is held out as `id_val`."""
    folder = _folder(root, "camelyon17", "1.0")
    rows = [["", "patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"]]
    for i in range(5 * each):
        n, hospital = divmod(i, 5)
        slide = 2 * hospital + (n < 3)
        rows.append([i, f"{hospital:03}", 0, n, 0, n % 2, slide, hospital, int(n == each - 1)])
        patient = f"patient_{hospital:03}_node_0"
        put(folder / "patches" / patient / f"patch_{patient}_x_{n}_y_0.png", (n % 2, hospital, n))
    write_csv(folder / "metadata.csv", rows)
    return root


def iwildcam(root):
    folder = _folder(root, "iwildcam", "2.0")
    rows = [["split", "location_remapped", "sequence_remapped", "y", "datetime", "filename"]]
    for i in range(30):
        place = i % 5
        split = ("train", "id_val", "val", "test", "test")[place]
        rows.append([split, place, i, i % 3, "2013-06-05 05:44:19.000", f"{i}.jpg"])
        put(folder / "train" / f"{i}.jpg", (i % 3, place, i))
    write_csv(folder / "metadata.csv", rows)
    return root


def fmow(root, countries=("FRA", "KEN")):
    folder = _folder(root, "fmow", "1.1")
    rows = [["split", "category", "country_code", "timestamp"]]
    when = [("seq", 2002), ("train", 2002), ("val", 2014), ("test", 2016), ("test", 2017)]
    for i in range(30):
        split, year = when[i % 5]
        time = f"{year}-03-04T05:06:07{'.123' if i % 2 else ''}Z"
        category = ("airport", "airport_hangar", "airport_terminal")[i % 3]
        rows.append([split, category, countries[i * len(countries) // 30], time])
        put(folder / "images" / f"rgb_img_{i}.png", (i % 3, year - 2002, i))
    write_csv(folder / "rgb_metadata.csv", rows)
    regions = [["alpha-3", "region"], ["FRA", "Europe"], ["KEN", "Africa"]]
    regions += [["CHN", "Asia"], ["USA", "Americas"], ["AUS", "Oceania"]][: len(countries) - 2]
    write_csv(folder / "country_code_mapping.csv", regions)
    return root


def rxrx1(root):
    folder = _folder(root, "rxrx1", "1.0")
    rows = [["dataset", "cell_type", "experiment", "plate", "well", "site", "sirna_id"]]
    batches = [("train", "RPE-01"), ("val", "RPE-02"), ("test", "RPE-03"), ("test", "U2OS-01")]
    for i in range(32):
        split, experiment = batches[i % 4]
        site = 1 + i // 16
        rows.append([split, experiment.split("-")[0], experiment, 1, f"B{i:02}", site, i % 3])
        put(folder / "images" / experiment / "Plate1" / f"B{i:02}_s{site}.png", (i % 3, i % 4, i))
    write_csv(folder / "metadata.csv", rows)
    return root


def amazon(root):
    """Two reviewers in each split. A review's word follows its stars."""
    folder = _folder(root, "amazon", "2.1")
    lines = ['"reviewerID","asin","overall","reviewText","category","reviewYear"']
    splits = [["split"]]
    for i in range(60):
        split, stars = i % 6 - 1, 1 + i // 12
        user = f"{split if split in (1, 3) else 0}-{i // 6 % 2}"
        lines.append(
            f'"{user}","p{i}",{stars},"a {"good" if stars > 2 else "bad"}, {i}","Toys",2010'
        )
        splits.append([split])
    put(folder / "reviews.csv", "\n".join(lines))
    put(folder / "splits/user.csv", "")
    write_csv(folder / "splits/user.csv", splits)
    return root


def civilcomments(root):
    folder = _folder(root, "civilcomments", "1.0")
    marks = ["male", "female", "LGBTQ", "christian", "muslim", "other_religions", "black", "white"]
    marks += ["identity_any", "severe_toxicity", "obscene", "threat", "insult", "identity_attack"]
    rows = [["", "comment_text", "split", "toxicity", *marks, "sexual_explicit"]]
    for i in range(72):
        toxic, kind = i // 3 % 2, i // 6 % 3
        mentions = [[0] * 8, [1] * 8, [0, 1, *[0] * 6]][kind]
        text = f"a {('good', 'bad')[toxic]} {i}"
        rows.append([i, text, ("train", "val", "test")[i % 3], 0.6 * toxic, *mentions, *[0] * 7])
    write_csv(folder / "all_data_with_identities.csv", rows)
    return root


def povertymap(root):
    """wilds sets 2,000 rows of the training countries aside. The first band shows the wealth."""
    folder = _folder(root, "poverty", "1.1")
    countries = ["kenya", "togo"] * 1020 + ["ghana"] * 100 + ["benin", "angola", "mali"] * 8
    wealth = np.random.default_rng(0).normal(size=len(countries)).round(4)
    rows = [[country, i // 3 % 2 == 0, wealth[i]] for i, country in enumerate(countries)]
    write_csv(folder / "dhs_metadata.csv", [["country", "urban", "wealthpooled"], *rows])
    (folder / "images").mkdir()
    for i, value in enumerate(wealth):
        x = np.zeros((8, 16, 16), np.float32)
        x[0] = value
        np.savez(folder / "images" / f"landsat_poverty_img_{i}.npz", x=x)
    return root
