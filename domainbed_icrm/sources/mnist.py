"""Reading and rotating MNIST digits."""

import gzip
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from domainbed_icrm.data.layout import missing_data
from domainbed_icrm.errors import UserError
from domainbed_icrm.sources.prepare.archives import GB, Archive
from domainbed_icrm.sources.prepare.recipe import Recipe

DIGITS = "0123456789"

_MD5 = {
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}
RECIPE = Recipe(
    tuple(
        Archive(
            f"{name}.gz",
            f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}.gz",
            (f"MNIST/raw/{name}", f"MNIST/raw/{name}.gz"),
            checksum=f"md5:{md5}",
            limit=GB,
        )
        for name, md5 in _MD5.items()
    )
)


def read_mnist(data_dir: Path, part: str, dataset: str) -> tuple[np.ndarray, np.ndarray]:
    """uint8 images [n, 28, 28] and labels of `part` ("train" or "t10k"), in torchvision's files."""
    images = _read_idx(data_dir, f"{part}-images-idx3-ubyte", dataset)
    labels = _read_idx(data_dir, f"{part}-labels-idx1-ubyte", dataset)
    if images.shape != (len(labels), 28, 28) or labels.max(initial=0) > 9:
        raise UserError(
            f"{data_dir / 'MNIST' / 'raw'}: the {part} images {images.shape} and labels "
            f"{labels.shape} are not matching 28 x 28 digits."
        )
    return images, labels


def _read_idx(data_dir: Path, name: str, dataset: str) -> np.ndarray:
    plain = data_dir / "MNIST" / "raw" / name
    path = plain if plain.exists() else plain.with_suffix(".gz")
    if not path.exists():
        raise missing_data(dataset, data_dir, f"MNIST/raw/{name}[.gz]")
    try:
        raw = path.read_bytes() if path == plain else gzip.decompress(path.read_bytes())
        if raw[:3] != b"\0\0\x08":
            raise ValueError("wrong header")
        shape = np.frombuffer(raw, ">u4", count=raw[3], offset=4)
        return np.frombuffer(raw, np.uint8, offset=4 + 4 * raw[3]).reshape(shape)
    except (OSError, EOFError, ValueError, IndexError, zlib.error) as error:
        raise UserError(f"{path} is truncated or not an MNIST file: {error}.") from error


def rotate(images: np.ndarray, degrees: int) -> np.ndarray:
    """uint8 [n, 28, 28] -> [n, 1, 28, 28], turned anticlockwise as DomainBed's RotatedMNIST is."""
    turned = (Image.fromarray(x).rotate(degrees, Image.Resampling.BILINEAR) for x in images)
    return np.stack([np.asarray(image) for image in turned])[:, None]
