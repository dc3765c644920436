"""`torch.load` for tensors and plain values only, in every supported torch.

The host's random hyperparameters are numpy scalars, and it saves them with its weights.
"""

import codecs
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from domainbed_icrm.torch_versions import HAS_SAFE_GLOBALS

_NUMPY: dict[str, Any] = {
    "numpy.core.multiarray.scalar": np.float64(0).__reduce__()[0],
    "numpy._core.multiarray.scalar": np.float64(0).__reduce__()[0],
    "numpy.dtype": np.dtype,
}
_ALLOWED = _NUMPY | {
    "_codecs.encode": codecs.encode,
    "collections.OrderedDict": OrderedDict,
    "torch.Size": torch.Size,
    "torch._utils._rebuild_parameter": torch._utils._rebuild_parameter,
    "torch._utils._rebuild_tensor_v2": torch._utils._rebuild_tensor_v2,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _ALLOWED[f"{module}.{name}"]


def numpy_scalars() -> list[Any]:
    """What `weights_only` must be told to allow for them."""
    kinds = ("float64", "float32", "int64", "int32", "bool")
    return [*((value, name) for name, value in _NUMPY.items()), *(type(np.dtype(k)) for k in kinds)]


def load_plain(path: Path) -> Any:
    if HAS_SAFE_GLOBALS:
        known = torch.serialization.get_safe_globals()  # Leaving the block would remove them.
        with torch.serialization.safe_globals([g for g in numpy_scalars() if g not in known]):
            return torch.load(path, map_location="cpu", weights_only=True)
    # An older `weights_only` takes no additions, and runs code from files in other formats.
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        scripted = any(name.endswith("constants.pkl") for name in archive.namelist())
        if scripted or file.read(4) != b"PK\x03\x04":
            raise pickle.UnpicklingError("not a file of torch.save")
    restricted = SimpleNamespace(__name__="restricted", Unpickler=_Unpickler)
    return torch.load(path, map_location="cpu", pickle_module=restricted, weights_only=False)
