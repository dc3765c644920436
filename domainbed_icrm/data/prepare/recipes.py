"""The addresses, checksums and ways round of this package's datasets."""

from domainbed_icrm.data import cifar10c, femnist, imagenet_r, ood_bench, tiny_imagenet_c
from domainbed_icrm.data.prepare import coco, corrupt, leaf
from domainbed_icrm.data.prepare.archives import GB, Archive
from domainbed_icrm.data.prepare.download import DRIVE
from domainbed_icrm.data.prepare.recipe import Ingredient, Recipe, Variant

_MNIST_MD5 = {
    "train-images-idx3-ubyte": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
    "train-labels-idx1-ubyte": "d53e105ee54ea40749a09fcbcd1e9432",
    "t10k-images-idx3-ubyte": "9fb629c4189551a2d022fa330f9573f3",
    "t10k-labels-idx1-ubyte": "ec29112dd5afa0611ce80d1b7f02629c",
}
_MNIST = Recipe(
    tuple(
        Archive(
            f"{name}.gz",
            f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}.gz",
            (f"MNIST/raw/{name}", f"MNIST/raw/{name}.gz"),
            checksum=f"md5:{md5}",
            limit=GB,
        )
        for name, md5 in _MNIST_MD5.items()
    )
)

_FEMNIST = Archive(
    "femnist-data.tar.gz",
    f"{DRIVE}1xvT13Sl3vJIsC2I7l7Mp8alHkqKQIXaa",
    femnist.FOLDERS,
    ("train/*.json", "val/*.json", "test/*.json"),
)
_LEAF = Ingredient(
    "LEAF's FEMNIST output",
    ("train/*.json", "test/*.json"),
    ("data/femnist/data", "femnist/data", "data", "femnist"),
)

_CIFAR_TRAIN = Archive(
    "CIFAR-10-C-new.tar.gz",
    f"{DRIVE}1blM7LHGR62-dVJjNAScsJMlzeiQS9DX1",
    (cifar10c.TRAIN_FOLDER,),
    ("train/gaussian_noise.npy", "val/speckle_noise.npy"),
)
_CIFAR_TEST = Archive(
    "CIFAR-10-C.tar",
    "https://zenodo.org/record/2535967/files/CIFAR-10-C.tar",
    (cifar10c.TEST_FOLDER,),
    ("labels.npy", "fog.npy"),
    "sha256:c72763e101c723b7c507b96205f7e938912a5d587376173b825850cf3cb876a7",
)
_CIFAR_CLEAN = Archive(
    "cifar-10-python.tar.gz",
    "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
    ("cifar-10-batches-py",),
    ("data_batch_1", "test_batch"),
    "md5:c58f30108f718f92721af3b95e74349a",
)

_TINY_TRAIN = Archive(
    "Tiny-ImageNet-C-new.tar.gz",
    f"{DRIVE}13hd39InVa5WqPUpuoJtl9kSSwyDFyFNc",
    (tiny_imagenet_c.TRAIN_FOLDER,),
    ("train/gaussian_noise/1", "val/speckle_noise/1"),
)
_TINY_TEST = Archive(
    "Tiny-ImageNet-C.tar",
    "https://zenodo.org/record/2536630/files/Tiny-ImageNet-C.tar",
    tiny_imagenet_c.TEST_FOLDERS,
    ("impulse_noise/1", "fog/1"),
)
_TINY_CLEAN = Archive(
    "tiny-imagenet-200.zip",
    "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
    ("tiny-imagenet-200",),
    ("wnids.txt", "train", "val/val_annotations.txt"),
    "md5:90528d7ca1a48142e341f4ef8d21d0de",
)

_IMAGENET_R = Archive(
    "imagenet-r.tar",
    "https://people.eecs.berkeley.edu/~hendrycks/imagenet-r.tar",
    (imagenet_r.FOLDER,),
    ("n[0-9]*/*_*.*",),
    "sha256:18c6bf493b39a0d975d48e587437f562caab9c52ae6327dcfa9dd8eb54aa1b52",
)

_OOD_BENCH = "https://github.com/m-Just/OoD-Bench"
_CELEBA = (
    Archive(
        "OoD-Bench.zip",
        f"{_OOD_BENCH}/archive/2140093fee982b19f122de2f198ec5831442daad.zip",
        (ood_bench.CELEBA_SPLITS,),
        ("tr_env1*.csv", "tr_env2*.csv", "te_env*.csv"),
    ),
    Archive(
        "img_align_celeba.zip",
        f"{DRIVE}0B7EVK8r0v71pZjFTYXZWM3FlRnM",
        (ood_bench.CELEBA_IMAGES,),
        ("[0-9]*.jpg",),
        "md5:00d2c5bc6d35e252742224ab0c1e8fcb",
    ),
)
_NICO = (
    Archive(
        "mixed_split_corrected.zip",
        None,
        (ood_bench.NICO_SPLITS,),
        ("env_train1.csv", "env_test.csv"),
        origin=f"OoD-Bench ({_OOD_BENCH})",
    ),
    *(
        Archive(
            f"{kind}.zip",
            None,
            (f"NICO/{kind}/images",),
            (f"{member}/*/",),
            origin="the authors of NICO (He et al. 2021)",
        )
        for kind, member in (("animal", "bear"), ("vehicle", "car"))
    ),
)

_COCO = Ingredient("COCO 2017", (coco.ANNOTATIONS, coco.IMAGES), ("coco", "COCO"))
_PLACES = Ingredient(
    "Places365",
    ("b/beach", "z/zen_garden"),
    ("data_256", "data_256_standard", "places/data_256", "places365/data_256"),
)


def _clean(title: str, archive: Archive) -> tuple[Ingredient]:
    return (Ingredient(title, archive.holds, archive.places, archive),)


RECIPES: dict[str, Recipe] = {
    "FEMNIST": Recipe((_FEMNIST,), Variant(femnist.FROM_LEAF, (_LEAF,), leaf.split_by_writer)),
    "RareGroupRotatedMNIST": _MNIST,
    "ColoredMNISTShift": _MNIST,
    "CIFAR10C": Recipe(
        (_CIFAR_TRAIN, _CIFAR_TEST),
        Variant(cifar10c.GENERATED, _clean("CIFAR-10", _CIFAR_CLEAN), corrupt.make_cifar),
    ),
    "TinyImageNetC": Recipe(
        (_TINY_TRAIN, _TINY_TEST),
        Variant(tiny_imagenet_c.GENERATED, _clean("Tiny ImageNet", _TINY_CLEAN), corrupt.make_tiny),
    ),
    "ImageNetR": Recipe((_IMAGENET_R,)),
    "ColoredCOCO": Recipe(variant=Variant("ColoredCOCO", (_COCO,), coco.make_colored)),
    "COCOPlaces": Recipe(variant=Variant("COCOPlaces", (_COCO, _PLACES), coco.make_places)),
    "NICO": Recipe(_NICO),
    "CelebABlond": Recipe(_CELEBA),
}


def recipe_of(name: str, dataset_class: object) -> Recipe:
    """The WILDS classes bring their own, since only they may ask wilds for its addresses."""
    own = getattr(dataset_class, "recipe", None)
    return own() if own else RECIPES.get(name, Recipe())
