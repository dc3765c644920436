"""Every command imports this module, so it names its classes rather than importing them."""

from domainbed_icrm.hooks import AlgorithmEntry, DatasetEntry, Hparam, hookimpl


@hookimpl
def domainbed_algorithms() -> list[AlgorithmEntry]:
    target = "label_smoothing.classes:SmoothERM"
    return [AlgorithmEntry("SmoothERM", target, "ERM with label smoothing", any_envs=True)]


@hookimpl
def domainbed_datasets() -> list[DatasetEntry]:
    target = "label_smoothing.classes:Blobs"
    return [DatasetEntry("Blobs", target, "three noise levels", needs_data_dir=False)]


@hookimpl
def domainbed_hparams(algorithm: str, dataset: str) -> dict[str, Hparam]:
    hparams = {}
    if algorithm == "SmoothERM":
        hparams["smoothing"] = Hparam(0.1, draw=lambda random: random.uniform(0, 0.3))
    if dataset == "Blobs":
        hparams["backbone"] = Hparam("mlp")
    return hparams
