from torch import Tensor
from torch.nn.functional import cross_entropy

from domainbed_icrm.data.batch import Batch
from domainbed_icrm.methods.icrm import ICRM


class SmoothICRM(ICRM):
    def loss(self, batch: Batch) -> Tensor:
        return cross_entropy(self.logits(batch), batch.y, label_smoothing=0.1)
