"""Environments, splits, feeds and the user's `Domains`."""
