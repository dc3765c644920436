"""Backbones and the GPT-2 head."""
