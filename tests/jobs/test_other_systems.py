"""What can be simulated here of macOS and Windows, and of a user's own settings of torch."""

import pytest
import torch
from torch import nn

from domainbed_icrm.jobs.launchers import parallel
from domainbed_icrm.networks.backbone import build_backbone
from domainbed_icrm.networks.small import AdaptivePool
from tests.helpers import cold_python, outcome, python, sweep


@pytest.mark.release
def test_spawned_jobs_give_what_forked_ones_give(tmp_path, monkeypatch):
    found = []
    for can_fork in (True, False):
        monkeypatch.setattr(parallel, "CAN_FORK", can_fork)
        folder = tmp_path / str(can_fork)
        flags = ("--algorithms", "ERM", "--command_launcher", "parallel", "--threads_per_job", 1)
        sweep(folder, *flags).ok()
        found += [outcome(done.parent) for done in folder.glob("*/done")]
    assert found == [found[0]] * 2


@pytest.mark.slow
def test_launchers_import_and_run_without_the_signals_that_windows_lacks(tmp_path):
    code = """
import signal, torch
for name in ("SIGHUP", "SIGKILL", "SIGUSR1", "SIGUSR2"):
    delattr(signal, name)
from domainbed_icrm.jobs.launchers import local, on_ray, on_slurm, parallel
on_ray._run_one(local.RemoteCommand("touch ran"), 1)
"""
    cold_python("-c", code, cwd=tmp_path).ok()
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize("shape", [(5, 5), (3, 7), (1, 2), (8, 8)])
@pytest.mark.parametrize("size", [2, 4])
def test_the_pool_for_mps_gives_torchs_values(shape, size):
    x = torch.randn(2, 3, *shape)
    torch.testing.assert_close(AdaptivePool(size).by_products(x), nn.AdaptiveAvgPool2d(size)(x))


@pytest.mark.parametrize("name", ["convnet", "small_convnet", "tuned_convnet", "resnet8"])
def test_no_backbone_has_a_pool_that_mps_refuses(name):
    layers = build_backbone((3, 32, 32), {"backbone": name}).modules()
    assert all(layer.output_size == 1 for layer in layers if type(layer) is nn.AdaptiveAvgPool2d)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="This torch lacks it")
def test_fit_trains_under_torchs_newer_switch_for_tf32(tmp_path):
    code = """
import torch, domainbed_icrm as icrm
torch.backends.cudnn.conv.fp32_precision = "ieee"
for name in ("ERM", "ERM_MAP"):
    icrm.fit(name, icrm.Domains.from_name("GaussianShift"), preset="quick", steps=2)
print(torch.backends.cudnn.conv.fp32_precision)
"""
    assert python("-c", code, cwd=tmp_path).ok().out.strip() == "ieee"
