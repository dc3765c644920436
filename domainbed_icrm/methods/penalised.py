"""ERM plus a penalty across environments, whose weight jumps from 1 after a warm-up."""

import torch
from torch import Tensor

from domainbed_icrm.hooks import Hparams
from domainbed_icrm.methods.base import Losses, Minibatches, adam, logged
from domainbed_icrm.methods.erm import ERM
from domainbed_icrm.networks.backbone import Shape


class PenalisedERM(ERM):
    #: Of the hyperparameters `<prefix>_lambda` and `<prefix>_penalty_anneal_iters`.
    prefix: str
    update_count: Tensor

    def __init__(
        self, input_shape: Shape, num_classes: int, num_domains: int, hparams: Hparams
    ) -> None:
        super().__init__(input_shape, num_classes, num_domains, hparams)
        self.register_buffer("update_count", torch.tensor([0]))

    def risk_and_penalty(self, outputs: Minibatches) -> tuple[Tensor, Tensor]:
        """From each environment's (logits, labels)."""
        raise NotImplementedError

    def update(self, minibatches: Minibatches, unlabeled: object = None) -> Losses:
        labels = [y for _, y in minibatches]
        logits = self.logits(minibatches).split([len(y) for y in labels])
        risk, penalty = self.risk_and_penalty(list(zip(logits, labels, strict=True)))
        past_warm_up = int(self.update_count) - self.hparams[f"{self.prefix}_penalty_anneal_iters"]
        weight = self.hparams[f"{self.prefix}_lambda"] if past_warm_up >= 0 else 1.0
        if past_warm_up == 0:  # Adam's moments do not suit the new scale.
            self.optimizer = adam(self.network, self.hparams)
        loss = risk + weight * penalty
        self.descend(loss)
        self.update_count += 1
        return {"loss": logged(loss), "nll": logged(risk), "penalty": logged(penalty)}
