"""Datasets, one file each, and the sampling, caching and downloading they share."""
