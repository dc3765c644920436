"""The hyperparameters of the datasets that read a user's own files."""

from domainbed_icrm.catalogue import presets
from domainbed_icrm.catalogue.presets import Defaults, fixed
from domainbed_icrm.settings import (
    BOOLEAN,
    FOR_A_CPU,
    TEXT,
    Hparam,
    Rule,
    integer,
    one_of,
    optional,
)

_NAMES = Rule(
    "a name or a list of names",
    lambda names: all(type(n) in (str, int) for n in (names if type(names) is list else [names])),
)
_COLUMN_OR_NONE = Rule(
    "a column's name, or false for none", lambda v: v is False or TEXT.accepts(v)
)


def _unset(rule: Rule, *names: str) -> dict[str, Hparam]:
    return dict.fromkeys(names, Hparam(None, rule=optional(rule)))


COLUMNS = {
    **_unset(TEXT, "input_column", "label_column", "domain_column"),
    **_unset(_COLUMN_OR_NONE, "split_column", "order_column"),
}
_ENCODING = _unset(TEXT, "encoding")
_IMAGES = _unset(TEXT, "images") | _unset(one_of("folders", "lists", "table"), "layout")
_ROWS = COLUMNS | _unset(TEXT, "file") | _unset(_NAMES, "test_domains", "val_domains")
_FEATURES = _unset(_NAMES, "feature_columns", "categorical_columns")
_FEATURES |= _unset(one_of(".", ","), "decimal")
#: They describe a file, so they do not follow a model to other data.
OF_A_FILE = (*_IMAGES, *_ENCODING, *_ROWS, *_FEATURES)


def images(preset: str) -> dict[str, Hparam]:
    usual = presets.domainbed_pictures(image_size=224, backbone="resnet50")(preset)
    return usual | _IMAGES | _ENCODING | COLUMNS


def tables(preset: str) -> dict[str, Hparam]:
    columns = {name: spec for name, spec in _ROWS.items() if name != "input_column"}
    return presets.vectors(preset) | columns | _ENCODING | _FEATURES


def arrays(preset: str) -> dict[str, Hparam]:
    standardize = {"standardize": Hparam(True, rule=BOOLEAN)}
    return presets.signals(preset) | fixed(backbone="by_shape") | _ROWS | standardize


def texts(max_tokens: int = 256, **values: object) -> Defaults:
    def defaults(preset: str) -> dict[str, Hparam]:
        if preset in FOR_A_CPU:
            chosen = presets.quick_training(600, "sentence-transformers/all-MiniLM-L6-v2", lr=1e-3)
            chosen["freeze_backbone"] = Hparam(True, rule=BOOLEAN, firm=True)
        else:
            chosen = presets.table6(small_images=False)
            chosen["lr"] = Hparam(1e-5, lambda r: 10 ** r.uniform(-5.5, -4.3))
            chosen |= fixed(backbone="distilbert/distilbert-base-uncased")
            chosen |= fixed(envs_per_step=2, batch_size=100)
        return chosen | {"max_tokens": Hparam(max_tokens, rule=integer(4, 8192))} | fixed(**values)

    return defaults


def text_files(preset: str) -> dict[str, Hparam]:
    return texts()(preset) | _ROWS | _ENCODING
