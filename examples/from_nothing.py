"""A method, an adapter, a scenario and a metric, with nothing installed or registered."""

import numpy as np
import torch
from torch import nn

import domainbed_icrm as icrm
from domainbed_icrm.adapt.base import Adapter
from domainbed_icrm.evaluation.scenario import Scenario
from domainbed_icrm.methods.base import Method
from domainbed_icrm.networks.backbone import build_backbone
from domainbed_icrm.settings import JobSettings, Setting, number


class CentredSettings(JobSettings):
    centring = Setting(1.0, number(0))


class Centred(Method):
    """Classifies an example's features minus their mean over its context."""

    settings = CentredSettings()
    any_envs = True

    def __init__(self, input_shape, num_classes, num_domains, hparams):
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.backbone = build_backbone(input_shape, hparams)
        self.head = nn.Linear(self.backbone.n_outputs, num_classes)

    def loss(self, batch):
        groups = batch.groups(self.encode(batch.x))
        centred = torch.cat([z - self.settings.centring * z.mean(0) for z in groups])
        return self.task.loss(self.head(centred), batch.y)

    def encode(self, x):
        return self.backbone(x)

    def answer(self, queries, context, sizes):
        means = [context[:size].sum(0) / max(size, 1) for size in sizes]
        return torch.stack([self.head(queries - self.settings.centring * m) for m in means])


class Recentre(Adapter):
    """Moves the inputs so that the context's mean is 0, as the training data's is."""

    def reset(self):
        super().reset()
        self.mean = 0

    def observe(self, x):
        self.mean = x.mean(0)

    def predict(self, x):
        return self.network(x - self.mean)


class FirstClassOnly(Scenario):
    def context(self, scene, queries, outside):
        return scene.rng.permutation(outside[scene.labels[outside] == 0])


def errors(logits, labels):
    return (logits.argmax(1) != labels).mean()


rng = np.random.default_rng(0)
site, y = np.repeat(np.arange(20), 300), rng.integers(2, size=6000)
x = rng.normal(size=(6000, 2)) + (3 * y + rng.normal(0, 4, 20)[site])[:, None]
data = icrm.Domains.from_arrays(x, y, site, test=range(15, 20))

model = icrm.fit(Centred, data, backbone=nn.Linear(2, 8), preset="quick")
model.save("centred.safetensors")
model = icrm.load("centred.safetensors", algorithm=Centred, backbone=nn.Linear(2, 8))
linear = icrm.fit("ERM", data, backbone=nn.Linear(2, 8), preset="quick")
adapted = icrm.adapt(linear, Recentre)

own = icrm.evaluate(model, data, [0, 50], metrics=errors)
misled = icrm.evaluate(model, data, [50], FirstClassOnly(), errors)
recentred = icrm.evaluate(adapted, data, [0, 50], metrics=errors)
for scores in (own, misled, recentred):
    print(scores.groupby(["scenario", "context"]).value.mean())
