"""Pictures, through a model's own transform."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from domainbed_icrm.catalogue.hub import from_hub
from domainbed_icrm.data.environment import ItemEnvironment
from domainbed_icrm.data.imitation import applied
from domainbed_icrm.data.pictures import PictureEnvironment, open_image
from domainbed_icrm.data.preprocessing import eight_bit

Transform = Callable[[Image.Image], Any]


def transform_of(module: Any) -> Transform | None:
    """The one that it comes with, as timm's and Hugging Face's models do."""
    if getattr(module, "pretrained_cfg", None):
        from timm.data import create_transform, resolve_model_data_config

        return create_transform(**resolve_model_data_config(module))
    if name := getattr(module, "name_or_path", None):
        return from_hub("AutoImageProcessor", name)
    return None


def are_pictures(x: Any) -> bool:
    is_list = isinstance(x, list | tuple) and bool(x)
    return is_list and all(isinstance(item, Image.Image | str | PathLike) for item in x)


def transformed(picture: Image.Image | str | PathLike[str], transform: Transform) -> Tensor:
    if isinstance(picture, Image.Image):
        return applied(transform, eight_bit(picture, "RGB"))
    return applied(transform, open_image(Path(picture)))


class Transformed(ItemEnvironment):
    #: No worker loads it, since a transform is often a lambda, which cannot be sent to one.
    in_memory = True

    def __init__(self, source: PictureEnvironment, transform: Transform) -> None:
        super().__init__(source.name, source.role, source.labels)
        self.source, self.transform = source, transform
        self.ordered, self.official = source.ordered, source.official

    def item(self, index: int, augment: bool) -> Tensor:
        return transformed(self.source.picture(index), self.transform)

    def original(self) -> PictureEnvironment:
        return self.source
