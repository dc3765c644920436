"""An algorithm and a dataset in DomainBed's shape."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from domainbed_icrm.networks.backbone import build_backbone


class SmoothERM(nn.Module):
    def __init__(
        self, input_shape: tuple[int, ...], num_classes: int, num_domains: int, hparams: Any
    ) -> None:
        super().__init__()
        self.featurizer = build_backbone(input_shape, hparams)
        self.classifier = nn.Linear(self.featurizer.n_outputs, num_classes)
        self.loss = nn.CrossEntropyLoss(label_smoothing=hparams["smoothing"])
        self.optimizer = torch.optim.Adam(self.parameters(), hparams["lr"])

    def update(
        self, minibatches: list[tuple[Tensor, Tensor]], unlabeled: object = None
    ) -> dict[str, float]:
        x, y = (torch.cat(parts) for parts in zip(*minibatches, strict=True))
        loss = self.loss(self.predict(x), y)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        return {"loss": loss.item()}

    def predict(self, x: Tensor) -> Tensor:
        return self.classifier(self.featurizer(x))


class Blobs(list[TensorDataset]):
    ENVIRONMENTS = ("calm", "noisy", "wild")
    N_STEPS, CHECKPOINT_FREQ = 101, 50
    input_shape, num_classes = (2,), 2

    def __init__(self, root: str | None, test_envs: list[int], hparams: Any) -> None:
        random = torch.Generator().manual_seed(0)
        for noise in (0.3, 0.6, 0.9):
            y = torch.randint(2, (200,), generator=random)
            x = 2 * y[:, None] - 1 + noise * torch.randn(200, 2, generator=random)
            self.append(TensorDataset(x, y))
