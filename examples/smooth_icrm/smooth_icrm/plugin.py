from domainbed_icrm.hooks import AlgorithmEntry, hookimpl


@hookimpl
def domainbed_algorithms() -> list[AlgorithmEntry]:
    return [AlgorithmEntry("SmoothICRM", "smooth_icrm.method:SmoothICRM", extends="ICRM")]
