"""SAR (Niu et al. 2023)."""

import re

import torch
from torch import Tensor, nn

from domainbed_icrm.adapt import descent
from domainbed_icrm.adapt.layers import norms
from domainbed_icrm.core.predictor import session
from domainbed_icrm.settings import JobSettings, Setting, number

#: The top of a ResNet and of a ViT stays as it is. timm, torchvision and Hugging Face name it so.
TOP = re.compile(
    r"(^|\.)(layer4|encoder\.stages\.3|(blocks\.|(encoder|vit)\.layers?\.|encoder_layer_)(9|10|11))\."
)
FINAL_NORMS = ("norm", "ln", "layernorm", "post_layernorm", "ln_post")


class SARSettings(JobSettings):
    sar_steps, sar_lr = descent.steps(), descent.rate()
    sar_optimizer = descent.optimizer("momentum")
    sar_margin = Setting(0.4, number(0))
    sar_radius = Setting(0.05, number(0))
    sar_reset_below = Setting(0.2, number(0))


class SAR(descent.Descent, isolates=True):
    """Lowers confident rows' entropy at the worst nearby weights, and resets if it collapses."""

    settings, prefix = SARSettings(), "sar"
    grid = (("sar_lr", descent.RATES), ("sar_reset_below", (0, 0.2)))

    @classmethod
    def moving(cls, model: nn.Module) -> list[nn.Parameter]:
        layers = list(norms(model).items())
        if layers and layers[-1][0].rpartition(".")[2] in FINAL_NORMS:
            layers.pop()
        return descent.scales_and_shifts(layer for name, layer in layers if not TOP.search(name))

    def reset(self) -> None:
        super().reset()
        self.running_loss: float | None = None

    def update(self, x: Tensor) -> Tensor:
        logits = self.network(x)
        entropy = descent.entropy(logits)
        margin = descent.entropy_margin(self.settings.sar_margin, logits)
        kept, loss = entropy < margin, None
        if kept.any():
            slopes = torch.autograd.grad(entropy[kept].mean(), self.weights, materialize_grads=True)
            length = torch.stack([slope.norm() for slope in slopes]).norm() + 1e-12
            here = [weight.detach().clone() for weight in self.weights]
            radius = self.settings.sar_radius
            self._move_to([w + radius * g / length for w, g in zip(here, slopes, strict=True)])
            there = descent.entropy(self.network(x))
            kept = kept & (there < margin)
            if kept.any():
                loss = there[kept].mean()
                self.optimizer.zero_grad()
                loss.backward(inputs=self.weights)
            self._move_to(here)
        if loss is None:
            session().outcomes["idle"] += 1
            return logits
        self.optimizer.step()
        before = loss.item() if self.running_loss is None else self.running_loss
        self.running_loss = 0.9 * before + 0.1 * loss.item()
        if self.running_loss < self.settings.sar_reset_below:
            session().outcomes["reset"] += 1
            self._move_to(self.trained)
            self.running_loss = None
            self.new_optimizer()
        return logits

    @torch.no_grad()
    def _move_to(self, values: list[Tensor] | list[nn.Parameter]) -> None:
        for weight, value in zip(self.weights, values, strict=True):
            weight.copy_(value)
