"""Small folders and lists of noisy grey pictures, whose brightness hints at the class."""

from itertools import product

import numpy as np
from PIL import Image

from tests.helpers import train

CLASSES = ("dark", "light")


def write_pictures(root, each=5, domains=("a", "b"), seed=0):
    """Gives (path, label, domain), sorted by class. One picture gives its class away in 69%."""
    rng, rows = np.random.default_rng(seed), []
    for domain, label, number in product(domains, CLASSES, range(each)):
        rows.append((f"{domain}/{label}/{number}.png", label, domain))
        grey = rng.normal(110 + 30 * CLASSES.index(label), 30) + rng.normal(0, 3, (8, 8))
        (root / domain / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(grey.clip(0, 255).astype(np.uint8)).save(root / rows[-1][0])
    return rows


def write_list(path, rows, *more):
    """Domain a trains and the others test. `more` heads the further cells of the rows."""
    lines = [("path", "label", "domain", *more, "split")]
    lines += [(*row, "train" if row[2] == "a" else "test") for row in rows]
    path.write_text("".join(",".join(map(str, line)) + "\n" for line in lines))
    return path


def train_on(data, folder, algorithm="ERM", *flags, **hparams):
    flags = ("--data_dir", data, *flags)
    return train(folder, algorithm, "ImageDomains", *flags, **{"image_size": 16} | hparams)
