"""With a frozen backbone, each image passes it once per job: training then reads its features."""

import copy

import numpy as np
import torch
from torch import Tensor, nn

from domainbed_icrm.data.environment import Converting, Environment, Table
from domainbed_icrm.data.loading import Loader
from domainbed_icrm.data.splits import Split
from domainbed_icrm.train.job_data import JobData

IMAGES_PER_PASS = 64


class FeatureEnvironment(Environment):
    """The features of another environment, computed when it is first used."""

    def __init__(self, source: Environment, backbone: nn.Module, loader: Loader) -> None:
        super().__init__(source.name, source.role, source.labels)
        self.ordered = source.ordered
        self.source, self.backbone, self.loader = source, backbone, loader
        self.features: Tensor | None = None

    def load(self, indices: np.ndarray, seeds: np.ndarray | None = None) -> Tensor:
        if self.features is None:
            device = next(self.backbone.parameters()).device
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                passes = self.loader.passes(Split.whole(self.source), IMAGES_PER_PASS)
                self.features = torch.cat([self.backbone(x).cpu() for _, x in passes])
        return self.features[indices]

    def table(self) -> Table:
        return Table(lambda indices: self.load(indices).numpy(), Converting(Tensor.float))


def as_features(data: JobData, backbone: nn.Module, loader: Loader) -> JobData:
    dataset = copy.copy(data.dataset)
    dataset.datasets = [FeatureEnvironment(env, backbone, loader) for env in data.environments]
    loader.resident.candidates = dataset.datasets
    return data.over(dataset)
