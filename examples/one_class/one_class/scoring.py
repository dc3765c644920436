import numpy as np
from scipy.special import softmax

from domainbed_icrm.evaluation.scenario import Scenario, Scene
from domainbed_icrm.settings import Setting, Settings, integer


class Options(Settings):
    rank = Setting(0, integer(0))


class OneClass(Scenario):
    """All of the context is of one class: the commonest, or the next for each `rank`."""

    settings = Options()

    def context(self, scene: Scene, queries: np.ndarray, outside: np.ndarray) -> np.ndarray:
        classes, counts = np.unique(scene.labels[scene.rows], return_counts=True)
        chosen = classes[np.argsort(-counts, kind="stable")][self.settings.rank % len(classes)]
        return scene.rng.permutation(outside[scene.labels[outside] == chosen])


def brier(logits: np.ndarray, labels: np.ndarray) -> float:
    errors = softmax(logits, axis=1) - np.eye(logits.shape[1])[labels]
    return float((errors**2).sum(1).mean())
