"""scikit-learn estimators whose `groups` are the domains."""

from dataclasses import replace
from numbers import Integral
from typing import Any, ClassVar

import joblib
import numpy as np
import pandas as pd
import sklearn
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import check_random_state, validation
from sklearn.utils.multiclass import check_classification_targets
from typing_extensions import Self

from domainbed_icrm import fitting, notices
from domainbed_icrm.algorithms import BASELINE, LINEAR
from domainbed_icrm.comparison.running import compare
from domainbed_icrm.comparison.verdict import Comparison
from domainbed_icrm.core.task import as_name
from domainbed_icrm.domains import Domains
from domainbed_icrm.errors import UserError
from domainbed_icrm.reading import names, screening
from domainbed_icrm.reading.frames import as_pandas, column_of
from domainbed_icrm.registry import presets
from domainbed_icrm.settings import Hparams

#: With one domain nothing can be held out, and "auto" takes a network from this many rows on.
ROWS_FOR_A_NETWORK = 1000
_ROUTED = {"groups": True, "order": True}
_NESTED = "hparams__"
_USE_A_COLUMN = (
    "Put the domain in a column of X, and name that in `groups`: scikit-learn's tools hand on "
    "nothing else by default."
)
#: What is no hyperparameter here, and the parameter that takes its place.
_PARAMETERS = {
    "seed": "random_state",
    "trial_seed": "random_state",
    "jobs": "n_jobs",
    "folds": "folds",
}


class ContextEstimator(BaseEstimator):
    """`method` is what `fit` takes, or "auto" for the one with the best mean in `compare`.

    `hparams` are its hyperparameters, and the reader's options. `groups` and `order` may name
    columns of X, in place of the arguments of those names. That works in every tool. "auto" chooses
    for new groups that have so many `labels`.
    """

    _task: ClassVar[str]
    __metadata_request__fit = __metadata_request__predict = __metadata_request__score = _ROUTED

    def __init__(
        self,
        method: Any = "auto",
        *,
        hparams: dict[str, Any] | None = None,
        groups: str | list[str] | None = None,
        order: str | None = None,
        labels: int = 0,
        folds: int = 3,
        n_jobs: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.method, self.hparams, self.groups, self.order = method, hparams, groups, order
        self.labels, self.folds, self.n_jobs = labels, folds, n_jobs
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        nested = self.hparams if deep and isinstance(self.hparams, dict) else {}
        return super().get_params(deep) | {_NESTED + name: value for name, value in nested.items()}

    def set_params(self, **params: Any) -> Self:
        """`hparams__lr` sets one hyperparameter, as a search does."""
        nested = {
            k.removeprefix(_NESTED): params.pop(k) for k in list(params) if k.startswith(_NESTED)
        }
        super().set_params(**params)
        if nested:
            self.hparams = (self.hparams or {}) | nested
        return self

    def fit(self, X: Any, y: Any, groups: Any = None, order: Any = None) -> Self:
        """Sets `model_`, its `method_`, and under "auto" the `comparison_` that chose that."""
        if not hasattr(validation, "validate_data"):
            raise UserError(f"This needs scikit-learn 1.6 or later, not {sklearn.__version__}.")
        if y is None:
            raise UserError(
                f"{type(self).__name__} requires y to be passed, but the target y is None."
            )
        x, groups, order = self._rows(X, groups, order, reset=True)
        hparams: Hparams = {"train_holdout": False, "progress": False} | (self.hparams or {})
        options = presets.FEATURES | presets.CHANNELS | presets.LABELS
        reading = {name: hparams.pop(name) for name in options if name in hparams}
        data = self._domains(x, y, groups, order, reading)
        seed = self.random_state
        if not isinstance(seed, Integral):
            seed = check_random_state(seed).randint(2**31)
        if self.method == "auto" and len(data.environments) > 1:
            return self._choose_and_fit(data, seed, hparams)
        self.method_ = self.method
        self.comparison_: Comparison | None = None
        if self.method == "auto":
            self.method_ = BASELINE if len(x) >= ROWS_FOR_A_NETWORK else LINEAR
        self.model_ = fitting.fit(self.method_, data, **{"trial_seed": seed} | hparams)
        if groups is None and (self.method == "auto" or self.model_.method.uses_context):
            _warn(f"`fit` got no groups, so {self._name} has learnt from all rows as one domain.")
        return self

    def _choose_and_fit(self, data: Domains, seed: int, hparams: Hparams) -> Self:
        for name in hparams.keys() & _PARAMETERS.keys():
            raise UserError(f"Give {_PARAMETERS[name]} to the estimator, not {name} in hparams.")
        jobs = self.n_jobs and joblib.effective_n_jobs(self.n_jobs)
        found = compare(data, None, self.folds, labels=self.labels, seed=seed, jobs=jobs, **hparams)
        self.method_ = found.highest
        self.model_ = found.fit(self.method_, progress=hparams["progress"])
        self.comparison_ = replace(found, train=None)  # Or a pickle would hold the training rows.
        return self

    @property
    def _name(self) -> str:
        return self.model_.args["algorithm"]

    def _domains(self, x: Any, y: Any, groups: Any, order: Any, reading: Hparams) -> Domains:
        y = validation.check_array(as_pandas(y), ensure_2d=False, dtype=None, input_name="y")
        y = self._checked(validation.column_or_1d(y, warn=True))
        # Every row gets a prediction, so no label is left out, and "unknown" is a class.
        if reading.get("missing_labels") != "keep" and y.dtype.kind in "iuf":
            for code in screening.missing_codes(y.astype(float)):
                raise UserError(
                    f"y holds {code:g}, which looks like a code for a missing value. Remove those "
                    'rows, or if it is real, set missing_labels to "keep" in hparams.'
                )
        if isinstance(x, pd.DataFrame) and "drop_columns" not in reading:
            reading = {"feature_columns": list(x.columns)} | reading
        reading |= {"task": self._task, "missing_labels": "keep"}
        sites = np.zeros(len(x), int) if groups is None else groups
        return Domains.from_arrays(x, y, sites, order=order, **reading)

    def _checked(self, y: np.ndarray) -> np.ndarray:
        return y.astype(float)

    def _rows(self, X: Any, groups: Any, order: Any, reset: bool = False) -> tuple[Any, Any, Any]:
        """The features, and each row's domain and place in the order."""
        x = self._validated(as_pandas(X), reset)
        if self.groups is not None:
            groups, x = _taken_out(x, self.groups)
        if self.order is not None:
            order, x = _taken_out(x, self.order)
        indexed = x if isinstance(X, pd.DataFrame) else range(len(x))
        if groups is not None:
            groups = column_of(groups, "domain", indexed)
        if order is not None and order is not False:
            order = column_of(order, "order", indexed)
        if isinstance(x, pd.DataFrame):
            x = x.reset_index(drop=True).rename(columns=str)
        return x, groups, order

    def _validated(self, x: Any, reset: bool) -> Any:
        """A frame, unless it is signals or images."""
        headings = () if reset else getattr(self, "feature_names_in_", ())
        is_array = isinstance(x, np.ndarray | list)
        if is_array and len(headings) and np.shape(x)[1:] == (len(headings),):
            x = pd.DataFrame(x, columns=headings).infer_objects()  # Wrappers pass a frame's values.
        checks: Any = {"ensure_all_finite": "allow-nan", "ensure_min_samples": 2 if reset else 1}
        checks |= {"skip_check_array": isinstance(x, pd.DataFrame), "allow_nd": True}
        x = validation.validate_data(self, x, reset=reset, **checks)
        return pd.DataFrame(x) if x.ndim == 2 else x

    def _ask(self, call: str, X: Any, groups: Any, order: Any, labels: Any, **more: Any) -> Any:
        """What the model's method of that name gives."""
        validation.check_is_fitted(self)
        x, groups, order = self._rows(X, groups, order)
        if labels is not None:
            labels = column_of(labels, "labels", X if isinstance(X, pd.DataFrame) else x)
        if groups is None and labels is None:
            groups, order = False, None
            if self.model_.method.uses_context:
                _warn(f"No groups were given, so {self._name} predicts without context.")
        return getattr(self.model_, call)(x, domain=groups, order=order, labels=labels, **more)


def _taken_out(x: Any, heading: Any) -> tuple[Any, pd.DataFrame]:
    """That column, or those of a list; and x without."""
    headings = list(heading) if isinstance(heading, list | tuple) else [heading]
    if x.ndim > 2 or not set(headings) <= set(x.columns):
        raise UserError(f"groups or order names the column {heading!r}, which X lacks.")
    return x[headings] if len(headings) > 1 else x[headings[0]], x.drop(columns=headings)


def _warn(sentence: str) -> None:
    notices.warn(f"{sentence} {_USE_A_COLUMN}")
    notices.forget()


class ContextClassifier(ClassifierMixin, ContextEstimator):
    __doc__ = ContextEstimator.__doc__
    _task = "classification"
    __metadata_request__predict_proba = _ROUTED

    def _checked(self, y: np.ndarray) -> np.ndarray:
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) < 2:
            raise UserError("y has only one class, and it takes two.")
        spelt: dict[str, Any] = {}
        for label in self.classes_.tolist():
            if (first := spelt.setdefault(names.plain(as_name(label)), label)) != label:
                raise UserError(f"y has the classes {first!r} and {label!r}. Use one spelling.")
        return y

    def _by_class(self, outputs: np.ndarray) -> np.ndarray:
        """In the order of `classes_`."""
        return outputs[:, self.model_.task.targets(self.classes_, names.plain).long().numpy()]

    def predict_proba(
        self, X: Any, groups: Any = None, order: Any = None, labels: Any = None
    ) -> np.ndarray:
        """Each row's context is other rows of its group in X; with `order`, earlier ones.

        It learns from their `labels`, in which None or NaN marks a row without one.
        """
        chances = self._ask("predict_proba", X, groups, order, labels)
        return self._by_class(chances)

    def predict(
        self, X: Any, groups: Any = None, order: Any = None, labels: Any = None
    ) -> np.ndarray:
        places = self.predict_proba(X, groups, order, labels).argmax(1)
        return self.classes_[places]

    def predict_set(
        self, X: Any, groups: Any = None, order: Any = None, labels: Any = None, level: float = 0.9
    ) -> np.ndarray:
        """Booleans [rows, classes], under "auto"."""
        sets = self._ask("predict_set", X, groups, order, labels, level=level)
        return self._by_class(sets)

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, order: Any = None
    ) -> float:
        return accuracy_score(y, self.predict(X, groups, order), sample_weight=sample_weight)


class ContextRegressor(RegressorMixin, ContextEstimator):
    __doc__ = ContextEstimator.__doc__
    _task = "regression"

    def predict(
        self, X: Any, groups: Any = None, order: Any = None, labels: Any = None
    ) -> np.ndarray:
        """As `ContextClassifier.predict_proba`."""
        return self._ask("predict_labels", X, groups, order, labels).astype(float)

    def predict_interval(
        self, X: Any, groups: Any = None, order: Any = None, labels: Any = None, level: float = 0.9
    ) -> np.ndarray:
        """The lower and upper ends [rows, 2], under "auto"."""
        return self._ask("predict_interval", X, groups, order, labels, level=level)

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, order: Any = None
    ) -> float:
        return r2_score(y, self.predict(X, groups, order), sample_weight=sample_weight)
