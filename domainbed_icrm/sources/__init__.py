"""Datasets, one file each with its download recipe."""
