"""Scenarios, metrics and the passes that turn them into logits."""
