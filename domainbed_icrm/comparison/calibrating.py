"""How wrong a method is on a fold's held-out domains, with each context that a call may have."""

from dataclasses import replace
from typing import Any

import numpy as np

from domainbed_icrm import api, notices
from domainbed_icrm.comparison.folds import Fold
from domainbed_icrm.comparison.pieces import Recipe
from domainbed_icrm.core.calibration import Condition, nonconformity
from domainbed_icrm.domains import Domains
from domainbed_icrm.eval_context import open_evaluator
from domainbed_icrm.runtime.devices import Resources
from domainbed_icrm.runtime.state import preserve_process

#: Beside those of the comparison itself.
SIZES, LABELS = (0, 5, 20, 50), (1, 5, 10, 20, 50)
ROWS_OF_A_DOMAIN = 1000


def nonconformities(fold: Fold, method: Any, recipe: Recipe) -> dict[Condition, list[np.ndarray]]:
    found = {}
    with preserve_process(progress=False), notices.held():
        data = Domains.of(fold.source)
        parts = api.ModelParts.of(recipe.fit(method, data, False))
        predictor, data = parts.meeting(data)
        tests = [
            s if s.env.ordered else s.sample(ROWS_OF_A_DOMAIN) for s in data.parts("test", "in")
        ]
        counts = {0, *LABELS, recipe.labels} if predictor.takes_labels else {0}
        with open_evaluator(predictor, parts.hparams, data, recipe.seed, Resources()) as evaluator:
            for count in (count for count in counts if count <= recipe.context):
                wanted = [count, recipe.context] if count else [*SIZES, recipe.context]
                longest = recipe.context if predictor.uses_context else 0
                sizes = sorted({min(size, longest) for size in wanted})
                own = replace(evaluator, method=predictor.showing_labels(count))
                scores = own.score_all(tests, sizes, keep_logits=True)
                for column, size in enumerate(sizes):
                    found[count, size] = [
                        nonconformity(np.asarray(score.logits)[column], split.labels)
                        for split, score in zip(tests, scores, strict=True)
                    ]
    return found
