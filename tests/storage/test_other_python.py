"""Files that one environment wrote, in another: ICRM_TEST_PYTHON names the other's Python."""

import os
import pickle

import numpy as np
import pytest
import torch

import domainbed_icrm as icrm
from domainbed_icrm.storage import checkpoints
from tests.helpers import python, tiny, train

PREDICT = """
import sys, numpy, torch, domainbed_icrm
x = torch.linspace(-1, 1, 20).view(10, 2)
for job in sys.argv[1:]:
    labels = torch.arange(5) % 2 if job == "ICRM_Supervised" else None
    logits = domainbed_icrm.load(job).predict(x[:5], x[5:], labels)
    numpy.save(job + "/logits.npy", logits.numpy())
"""


def test_checkpoints_load_in_the_other_environment_both_ways(tmp_path):
    if not (other := os.environ.get("ICRM_TEST_PYTHON")):
        pytest.skip("ICRM_TEST_PYTHON does not name another environment's Python")
    options = {"cwd": tmp_path, "executable": os.path.abspath(other)}  # noqa: PTH100
    flags = ("--algorithm", "ICRM", "--dataset", "GaussianShift", "--steps", 3, "--hparams", tiny())
    python("-m", "domainbed_icrm", "train", *flags, "--output_dir", "there", **options).ok()
    for name in ("ICRM_Supervised", "VREx_MAP"):
        train(tmp_path / name, name).ok()
    python("-c", PREDICT, "there", "ICRM_Supervised", "VREx_MAP", **options).ok()
    x = torch.linspace(-1, 1, 20).view(10, 2)
    for job in ("there", "ICRM_Supervised", "VREx_MAP"):
        labels = torch.arange(5) % 2 if job == "ICRM_Supervised" else None
        here = icrm.load(tmp_path / job).predict(x[:5], x[5:], labels)
        np.testing.assert_allclose(here, np.load(tmp_path / job / "logits.npy"), atol=1e-5)


def test_numpy_scalars_load_and_code_does_not(tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"rate": np.float64(0.5), "count": np.int64(3)}, tmp_path / "plain")
    assert checkpoints.load(tmp_path / "plain") == {"rate": 0.5, "count": 3}
    torch.save({"rate": Code()}, tmp_path / "zipped")
    (tmp_path / "bare").write_bytes(pickle.dumps(Code()) + (tmp_path / "plain").read_bytes())
    for name in ("zipped", "bare"):
        with pytest.raises(icrm.UserError, match="not loaded"):
            checkpoints.load(tmp_path / name)
    assert not (tmp_path / "ran").exists()
