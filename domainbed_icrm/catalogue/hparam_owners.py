"""Hyperparameter names that a fork and a plugin both define, such as `backbone`.

The checkout's name wins: in `--hparams`, in records and in the checkout's code, `backbone` is its
own and ours is `icrm:backbone`. A plugin's code gets ours as `backbone`, and the checkout's as
`host:backbone`. Without such a name the two views are the same.
"""

from collections.abc import Iterable

from domainbed_icrm.catalogue import registry
from domainbed_icrm.catalogue.registry import PREFIX
from domainbed_icrm.settings import Hparams

HOSTS = "host:"
#: The checkout reads the name, but has given it no value.
UNSET = "<unset>"
#: DomainBed's own, which this package reads or sets with DomainBed's meaning.
SHARED = frozenset(
    {
        *("lr", "weight_decay", "batch_size", "class_balanced", "data_augmentation"),
        *("nonlinear_classifier", "freeze_bn", "resnet_dropout"),
        *("mlp_width", "mlp_depth", "mlp_dropout"),
        *("irm_lambda", "irm_penalty_anneal_iters", "vrex_lambda", "vrex_penalty_anneal_iters"),
    }
)


def contested(names: Iterable[str]) -> set[str]:
    """Of a plugin's `names`, those that the checkout uses for something of its own."""
    checkout = registry.host()
    return set(names).intersection(checkout.own_hparams() - SHARED) if checkout else set()


def for_checkout(hparams: Hparams) -> Hparams:
    names = [key.removeprefix(HOSTS) for key in hparams if key.startswith(HOSTS)]
    view = hparams.copy() if names else hparams
    for name in names:
        view[PREFIX + name] = view.pop(name)
        if (value := view.pop(HOSTS + name)) != UNSET:
            view[name] = value
    return view


def for_plugins(hparams: Hparams) -> Hparams:
    names = [key.removeprefix(PREFIX) for key in hparams if key.startswith(PREFIX)]
    view = hparams.copy() if names else hparams
    for name in names:
        view[HOSTS + name] = view.get(name, UNSET)
        view[name] = view.pop(PREFIX + name)
    return view
