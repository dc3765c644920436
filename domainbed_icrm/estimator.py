"""scikit-learn estimators whose `groups` are the domains."""

from typing import Any, ClassVar

import numpy as np
import pandas as pd
import sklearn
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_random_state, validation
from sklearn.utils.multiclass import check_classification_targets
from typing_extensions import Self

from domainbed_icrm import api, notices
from domainbed_icrm.algorithms import BASELINE, WITHOUT_CONTEXT
from domainbed_icrm.comparison.running import compare
from domainbed_icrm.data.tables.frames import column_of
from domainbed_icrm.domains import Domains
from domainbed_icrm.errors import UserError
from domainbed_icrm.settings import Hparams

#: With one domain nothing can be held out, and "auto" takes a network from this many rows on.
ROWS_FOR_A_NETWORK = 1000
_ROUTED = {"groups": True, "order": True}


class ContextEstimator(BaseEstimator):
    """`method` is what `fit` takes, or "auto" for the one with the best mean in `compare`.

    `hparams` are its hyperparameters. `groups` and `order` may name columns of X, in place of
    the arguments of those names; a scorer such as "roc_auc" hands on nothing but X.
    """

    _task: ClassVar[str]
    __metadata_request__fit = __metadata_request__predict = __metadata_request__score = _ROUTED

    def __init__(
        self,
        method: Any = "auto",
        *,
        hparams: dict[str, Any] | None = None,
        groups: str | None = None,
        order: str | None = None,
        folds: int = 3,
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method, self.hparams, self.groups, self.order = method, hparams, groups, order
        self.folds, self.n_jobs, self.random_state = folds, n_jobs, random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any, groups: Any = None, order: Any = None) -> Self:
        """Sets `model_`, its `method_`, and under "auto" the `comparison_` that chose that."""
        if not hasattr(validation, "validate_data"):
            raise UserError(f"This needs scikit-learn 1.6 or later, not {sklearn.__version__}.")
        if y is None:
            raise UserError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        x, groups, order = self._rows(X, groups, order, reset=True)
        y = validation.check_array(y, ensure_2d=False, dtype=None, input_name="y")
        targets = self._targets(validation.column_or_1d(y, warn=True))
        sites = np.zeros(len(x), int) if groups is None else groups
        reading = {"task": self._task, "features": list(x.columns), "missing_labels": "keep"}
        data = Domains.from_arrays(x, targets, sites, order=order, **reading)
        hparams: Hparams = {"train_holdout": False, "progress": False} | (self.hparams or {})
        seed = self.random_state
        seed = seed if isinstance(seed, int) else check_random_state(seed).randint(2**31)
        self.method_, self.comparison_ = self.method, None
        if self.method == "auto" and len(data.environments) == 1:
            self.method_ = BASELINE if len(x) >= ROWS_FOR_A_NETWORK else WITHOUT_CONTEXT[0]
        elif self.method == "auto":
            jobs = None if self.n_jobs == -1 else self.n_jobs
            self.comparison_ = compare(data, None, self.folds, seed=seed, jobs=jobs, **hparams)
            self.method_ = self.comparison_.highest
        self.model_ = api.fit(self.method_, data, trial_seed=seed, **hparams)
        return self

    def _targets(self, y: np.ndarray) -> np.ndarray:
        return y.astype(float)

    def _rows(self, X: Any, groups: Any, order: Any, reset: bool = False) -> tuple[Any, Any, Any]:
        """The features as a frame, and each row's domain and place in the order."""
        is_frame = isinstance(X, pd.DataFrame)
        checks: Any = {"ensure_all_finite": "allow-nan", "ensure_min_samples": 1 + reset}
        x = validation.validate_data(self, X, reset=reset, skip_check_array=is_frame, **checks)
        x, given = pd.DataFrame(x), {"groups": groups, "order": order}
        for meaning, values in given.items():
            if (heading := getattr(self, meaning)) is not None:
                if heading not in x:
                    raise UserError(f"{meaning} is the column {heading!r}, which X lacks.")
                values, x = x[heading], x.drop(columns=heading)
            if values is not None and values is not False:
                given[meaning] = column_of(values, meaning, X if is_frame else x).to_numpy()
        return x.reset_index(drop=True).rename(columns=str), given["groups"], given["order"]

    def _outputs(self, X: Any, groups: Any, order: Any) -> np.ndarray:
        validation.check_is_fitted(self)
        x, groups, order = self._rows(X, groups, order)
        if groups is None and self.model_.method.uses_context:
            notices.warn(
                f"No groups were given, so {self.model_.args['algorithm']} predicts without "
                "context. Under a named scorer, put them in a column of X, and name it in `groups`."
            )
            notices.forget()
        if groups is None:
            return self.model_.predict(x).double().numpy()
        return self.model_.predict(x, domain=groups, order=order).double().numpy()


class ContextClassifier(ClassifierMixin, ContextEstimator):
    __doc__ = ContextEstimator.__doc__
    _task = "classification"
    __metadata_request__predict_proba = _ROUTED

    def _targets(self, y: np.ndarray) -> np.ndarray:
        check_classification_targets(y)
        self.classes_, places = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise UserError("y has only one class, and it takes two.")
        return places

    def predict_proba(self, X: Any, groups: Any = None, order: Any = None) -> np.ndarray:
        """Each row's context is other rows of its group in X; with `order`, earlier ones."""
        return softmax(self._outputs(X, groups, order), 1)

    def predict(self, X: Any, groups: Any = None, order: Any = None) -> np.ndarray:
        places = self._outputs(X, groups, order).argmax(1)
        return self.classes_[places]

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, order: Any = None
    ) -> float:
        return accuracy_score(y, self.predict(X, groups, order), sample_weight=sample_weight)


class ContextRegressor(RegressorMixin, ContextEstimator):
    __doc__ = ContextEstimator.__doc__
    _task = "regression"

    def predict(self, X: Any, groups: Any = None, order: Any = None) -> np.ndarray:
        """Each row's context is other rows of its group in X; with `order`, earlier ones."""
        return self._outputs(X, groups, order)[:, 0]

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, order: Any = None
    ) -> float:
        return r2_score(y, self.predict(X, groups, order), sample_weight=sample_weight)
