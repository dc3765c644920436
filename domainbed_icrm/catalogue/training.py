"""The catalogue of feeds, trainers and transforms."""

from domainbed_icrm.entries import FeedEntry, TrainerEntry, TransformEntry
from domainbed_icrm.hooks import hookimpl

_FEEDS, _TRAINERS = "domainbed_icrm.data.feed", "domainbed_icrm.train.trainers"


@hookimpl
def domainbed_feeds() -> list[FeedEntry]:
    return [
        FeedEntry("per-env", f"{_FEEDS}:Feed", "a minibatch from each sampled environment"),
        FeedEntry("distinct", f"{_FEEDS}:DistinctFeed", "the same, cut short rather than repeat"),
        FeedEntry("pooled", f"{_FEEDS}:PooledFeed", "minibatches from all environments together"),
    ]


@hookimpl
def domainbed_trainers() -> list[TrainerEntry]:
    return [
        TrainerEntry("gradient", f"{_TRAINERS}:GradientTrainer", "descends a Method's loss"),
        TrainerEntry("update", f"{_TRAINERS}:Trainer", "calls the algorithm's own update"),
        TrainerEntry("bilevel", f"{_TRAINERS}:BilevelTrainer", "the same, with a second batch"),
    ]


@hookimpl
def domainbed_transforms() -> list[TransformEntry]:
    summaries = {
        "affine": "images: turned, sheared, scaled and moved",
        "warp": "images: bent by a smooth field",
        "gamma": "intensities raised to a power",
        "stroke": "images: bright parts grown or shrunk",
        "rotation": "signals: every three channels turned as one sensor",
        "stretch": "signals: faster or slower",
        "amplitude": "signals: the swings about a window's mean, larger or smaller",
        "gain": "each channel or feature scaled",
        "offset": "each channel or feature moved",
    }
    module = "domainbed_icrm.data.transforms"
    return [TransformEntry(name, f"{module}:{name}", text) for name, text in summaries.items()]
