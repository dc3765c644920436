"""The catalogue of what is known about DomainBed's own algorithms and datasets."""

from domainbed_icrm.entries import AlgorithmEntry, DatasetEntry
from domainbed_icrm.registry.presets import colored_mnist, mirror

CLASSES = "domainbed_icrm.host.domainbed.classes"
#: Read, and found to give no meaning to a minibatch's position. The others, and any that a fork
#: adds, get every environment at each step.
ANY_ENVS = {
    *("ERM", "ERMPlusPlus", "Fish", "IRM", "Mixup", "MLDG", "CORAL"),
    *("MMD", "SagNet", "ARM", "VREx", "RSC", "SD", "ANDMask"),
    *("SANDMask", "IGA", "SelfReg", "IB_ERM", "IB_IRM", "CAD", "CondCAD"),
    *("Transfer", "CausIRL_CORAL", "CausIRL_MMD", "EQRM", "RDM", "URM"),
}
DISTRIBUTED = {"ERM"}
_MASKED = "it masks gradients, so its step is not the gradient of any objective"
_CLONED = "it steps a clone of the network, so no single objective gives its update"
_PHASED = "it steps the backbone more than once per update, on different objectives"
#: Equation 3 of MAP needs the base's step to be one gradient step on one objective.
NOT_WRAPPABLE = {
    "ANDMask": _MASKED,
    "SANDMask": _MASKED,
    "Fish": _CLONED,
    "MLDG": _CLONED,
    "SagNet": _PHASED,
    "Transfer": _PHASED,
    "ERMPlusPlus": "it predicts with a moving average of its weights, not with those it trains",
    "Fishr": "its penalty comes from backpack's hooks, which do not see the adapters",
}
SMALL_IMAGES = ("Debug28", "RotatedMNIST", "ColoredMNIST")
INPUT_SHAPES = {"Debug28": (3, 28, 28), "RotatedMNIST": (1, 28, 28), "ColoredMNIST": (2, 28, 28)}
#: How the names of its sets of 224-pixel pictures begin.
LARGE = (
    "Debug224",
    "VLCS",
    "PACS",
    "DomainNet",
    "OfficeHome",
    "Terra",
    "SVIRO",
    "WILDS",
    "Spawrious",
)
DEFAULTS = {"ColoredMNIST": colored_mnist}


def algorithm_entry(name: str, any_envs: bool | None) -> AlgorithmEntry:
    """`any_envs` is what its class says, if it does."""
    return AlgorithmEntry(
        name,
        f"{CLASSES}:algorithms.{name}",
        from_host=True,
        any_envs=name in ANY_ENVS if any_envs is None else bool(any_envs),
        distributed=name in DISTRIBUTED,
        not_wrappable=NOT_WRAPPABLE.get(name),
    )


def dataset_entry(name: str) -> DatasetEntry:
    return DatasetEntry(
        name,
        f"{CLASSES}:datasets.{name}",
        from_host=True,
        small_images=name in SMALL_IMAGES,
        needs_data_dir=not name.startswith("Debug"),
        defaults=(lambda preset: mirror(True)) if name.startswith(LARGE) else DEFAULTS.get(name),
        input_shape=INPUT_SHAPES.get(name, (3, 224, 224) if name.startswith(LARGE) else None),
    )
