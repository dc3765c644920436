"""The dropout of `tuned_mlp`, which draws its own masks."""

import pytest
import torch

from domainbed_icrm.networks.small import Dropout


@pytest.mark.parametrize("rate", [0.01, 0.2, 0.9])
def test_each_unit_is_dropped_at_the_rate_and_apart_from_its_neighbours(rate):
    torch.manual_seed(0)
    outputs = Dropout(rate)(torch.ones(50_000, 4))
    assert outputs.unique().tolist() == pytest.approx([0, 1 / (1 - rate)])
    assert (outputs == 0).float().mean(0).tolist() == pytest.approx([rate] * 4, abs=0.006)
    assert torch.corrcoef(outputs.T).allclose(torch.eye(4), atol=0.02)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_any_shape_and_type_is_kept_and_prediction_drops_nothing(dtype):
    x, layer = torch.ones(3, 5, dtype=dtype), Dropout(0.5)
    assert (layer(x).shape, layer(x).dtype) == (x.shape, dtype)
    assert layer.eval()(x).equal(x)
