"""What an experiment tracker is told of a checkpoint."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

from domainbed_icrm import records


def scalars_of(record: Mapping[str, Any]) -> dict[str, float]:
    details = record[records.KEY]
    scalars = {
        f"train/{name}": value
        for name, value in record.items()
        if isinstance(value, float) and not name.endswith("_acc")
    }
    if (score := records.validation_value(record)) is not None:
        scalars["validation"] = score
    by_size = zip(*details["context_acc"].values(), strict=True)
    for size, accuracies in zip(details["context_sizes"], by_size, strict=True):
        scalars[f"test_avg/context_{size}"] = fmean(accuracies)
        scalars[f"test_worst/context_{size}"] = min(accuracies)
    return scalars
