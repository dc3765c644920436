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
    number,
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


_NUMBERS = Rule(
    "a number or a list of numbers",
    lambda codes: all(map(number().accepts, codes if type(codes) is list else [codes])),
)
COLUMNS = {
    **_unset(TEXT, "input_column", "label_column", "domain_column"),
    **_unset(_COLUMN_OR_NONE, "split_column", "order_column"),
}
#: These say what is meant where the data has two readings.
LABELS = _unset(one_of("drop", "keep"), "missing_labels") | _unset(one_of("classification"), "task")
FEATURES = _unset(_NAMES, "feature_columns", "categorical_columns")
FEATURES |= _unset(one_of(".", ","), "decimal") | _unset(_NUMBERS, "missing_values")
CHANNELS = _unset(BOOLEAN, "channels_last")
ROLES = _unset(_NAMES, "test_domains", "val_domains")
_ENCODING = _unset(TEXT, "encoding")
_IMAGES = _unset(TEXT, "images") | _unset(one_of("folders", "lists", "table"), "layout")
_ROWS = COLUMNS | LABELS | ROLES | _unset(TEXT, "file")
#: They describe a file, so they do not follow a model to other data.
OF_A_FILE = (*_IMAGES, *_ENCODING, *_ROWS, *FEATURES, *CHANNELS)
STANDARDIZE = {"standardize": Hparam(True, rule=BOOLEAN)}
#: What all of a user's data has. Without a value, only data with no validation domain holds out.
SPLITTING = {"drop_copies": Hparam(True, rule=BOOLEAN)} | _unset(BOOLEAN, "train_holdout")


def images(preset: str) -> dict[str, Hparam]:
    usual = presets.domainbed_pictures(image_size=224, backbone="resnet50")(preset)
    return usual | presets.mirror(False) | _IMAGES | _ENCODING | COLUMNS | LABELS | SPLITTING


def tables(preset: str) -> dict[str, Hparam]:
    columns = {name: spec for name, spec in _ROWS.items() if name != "input_column"}
    return presets.vectors(preset) | columns | _ENCODING | FEATURES | STANDARDIZE | SPLITTING


def arrays(preset: str) -> dict[str, Hparam]:
    reading = _ROWS | FEATURES | CHANNELS | STANDARDIZE | SPLITTING
    return presets.signals(preset) | fixed(backbone="by_shape") | reading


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
    return texts()(preset) | _ROWS | _ENCODING | SPLITTING
