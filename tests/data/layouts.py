"""Tiny datasets in the published layouts, and ways to open them."""

import csv
import io
import json
import os
import pickle
from functools import cache

import numpy as np
from PIL import Image

import domainbed_icrm as icrm
from domainbed_icrm.reading.images.layouts import read_manifest
from domainbed_icrm.sources.corrupted_sets import CIFAR_SPLIT, TINY_SPLIT


def open_dataset(name, root, **hparams):
    values = icrm.default_hparams("ERM", name, preset="quick", **hparams)
    return icrm.get_dataset_class(name)(str(root), [], values)


def manifest_rows(path):
    """The path, label and domain of each image, in the dataset's order."""
    table = read_manifest(path, {}).table
    return list(zip(table.path, table.label, table.domain, strict=True))


def role_counts(dataset, count=lambda env: 1):
    return [sum(count(e) for e in dataset if e.role == role) for role in ("train", "val", "test")]


@cache
def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (8, 8), colour).save(file, "PNG")
    return file.getvalue()


def put(path, content=(0, 0, 0)):
    """Write bytes, text, or a picture of one colour."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = png(content) if isinstance(content, tuple) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def reds(env):
    """Layouts paint an example's label into its red channel."""
    return [env.picture(i).getpixel((0, 0))[0] for i in range(len(env))]


def settle(folder):
    """Age everything, as an index is trusted only for folders that have stopped changing."""
    for path in (folder, *folder.rglob("*")):
        os.utime(path, (1e9, 1e9))


def snapshot(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {p.relative_to(folder): p.read_bytes() for p in files if p.suffix != ".lock"}


def write_csv(path, rows):
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return put(path, text.getvalue())


def domains(root, names=("art", "photo"), classes=("cat", "dog"), each=3):
    for green, domain in enumerate(names):
        for red, kind in enumerate(classes):
            for blue in range(each):
                put(root / domain / kind / f"{blue}.png", (red, green, blue))
    return root


def cifar_c(root, each=2):
    """Red is the label and green the severity."""
    labels = np.arange(5 * each) % 10
    images = np.zeros((5 * each, 32, 32, 3), np.uint8)
    images[..., 0] = labels[:, None, None]
    images[..., 1] = np.repeat(np.arange(1, 6), each)[:, None, None]
    for role, corruption in {env[:2] for env in CIFAR_SPLIT}:
        folder = root / ("CIFAR-10-C" if role == "test" else f"CIFAR-10-C-new/{role}")
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / corruption, images)
        np.save(folder / ("labels" if role == "test" else f"{corruption}_labels"), labels)
    return root


def tiny_c(root, test="Tiny-ImageNet-C"):
    for role, corruption, severity in TINY_SPLIT:
        top = root / (test if role == "test" else f"Tiny-ImageNet-C-new/{role}")
        for label, wnid in enumerate(("n02", "n04", "n06")):
            put(top / corruption / str(severity) / wnid / "0.JPEG", (label, severity, 0))
    return root


def clean_cifar(root, train, test):
    """Each of `train` and `test` is (images [n, 32, 32, 3], labels)."""
    for name, (images, labels) in (("data_batch_1", train), ("test_batch", test)):
        rows = images.transpose(0, 3, 1, 2).reshape(len(images), -1)
        batch = {b"data": rows, b"labels": [int(label) for label in labels]}
        put(root / "cifar-10-batches-py" / name, pickle.dumps(batch, protocol=2))
    return root


def leaf_file(path, writers):
    """`writers`: name -> (uint8 images [n, 784], labels)."""
    data = {w: {"x": (np.array(x) / 255).tolist(), "y": list(y)} for w, (x, y) in writers.items()}
    return put(path, json.dumps({"users": list(data), "user_data": data}))


def femnist(root, folder="femnist-data"):
    for label, role in enumerate(("train", "val", "test")):
        writer = (np.full((3, 784), 255 - label), [label] * 3)
        leaf_file(root / folder / role / "shard.json", {f"f{9 - label}": writer})
    return root


def idx(array):
    array = np.asarray(array, np.uint8)
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def mnist(root, count):
    """Each image's pixels are its digit plus 1."""
    for part in ("train", "t10k"):
        digits = np.arange(count) % 10
        images = np.broadcast_to(digits[:, None, None] + 1, (count, 28, 28))
        put(root / "MNIST/raw" / f"{part}-images-idx3-ubyte", idx(images))
        put(root / "MNIST/raw" / f"{part}-labels-idx1-ubyte", idx(digits))
    return root
