"""WILDS' datasets here, and the plugins' datasets in `wilds`."""
