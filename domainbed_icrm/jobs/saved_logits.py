"""Each test example's logits, with what identifies it, as one .npz file."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from domainbed_icrm.data.base import fingerprint
from domainbed_icrm.evaluation.tally import Score
from domainbed_icrm.files import atomic_write, write_error
from domainbed_icrm.train.job_data import JobData

FORMAT = 1


def save_logits(
    folder: Path,
    about: Mapping[str, object],
    data: JobData,
    sizes: Sequence[int],
    tests: Mapping[int, Score],
) -> Path:
    """The name begins with `about`'s first three values, and differs whenever any of it does."""
    splits = [data.splits[i]["in"] for i in tests]
    arrays = {
        "format": np.array(FORMAT),
        "about": np.array(json.dumps(about)),
        "context_sizes": np.array(sizes),
        "class_names": np.array([str(name) for name in data.dataset.class_names]),
        "logits": np.concatenate([s.logits for s in tests.values() if s.logits is not None], 1),
        "label": np.concatenate([split.labels for split in splits]),
        "environment": np.repeat([s.env.name for s in splits], [len(s) for s in splits]),
        "index": np.concatenate([split.indices for split in splits]),
    }
    if all(files := [split.env.files() or [] for split in splits]):
        arrays["path"] = np.array(
            [own[i] for own, s in zip(files, splits, strict=True) for i in s.indices]
        )
    words = re.findall(r"[A-Za-z0-9_]+", " ".join(map(str, list(about.values())[:3])))
    path = folder / f"{'-'.join(words)[:150]}-{fingerprint(dict(about), list(sizes))}.npz"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise write_error(folder, error) from error
    with atomic_write(path) as file:
        np.savez(file, **arrays)  # type: ignore[arg-type]
    return path
