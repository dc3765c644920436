"""TENT (Wang et al. 2021), episodic: each context starts from the trained weights."""

import torch
from torch import Tensor, nn

from domainbed_icrm.methods.bn_adapt import BN_Adapt, blend_statistics
from domainbed_icrm.networks.backbone import batch_norms

OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}


class TENT(BN_Adapt):
    """Lowers the entropy of the context's predictions through BatchNorm's scales and shifts."""

    @torch.enable_grad()
    def adapt(self, network: nn.Module, context: Tensor) -> None:
        network.requires_grad_(False)
        layers = [layer.train().requires_grad_() for layer in batch_norms(network)]
        affine = [parameter for layer in layers for parameter in layer.parameters(recurse=False)]
        optimizer = OPTIMIZERS[self.hparams["tent_optimizer"]](affine, self.hparams["tent_lr"])
        # BatchNorm refuses a single value; a second copy has the same statistics.
        batch = context if len(context) > 1 else torch.cat([context, context])
        for _ in range(self.hparams["tent_steps"]):
            logits = network(batch)
            entropy = -(logits.softmax(1) * logits.log_softmax(1)).sum(1).mean()
            optimizer.zero_grad()
            entropy.backward(inputs=affine)
            optimizer.step()
        blend_statistics(network, context, weight=1.0)
