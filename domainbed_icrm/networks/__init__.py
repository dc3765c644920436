"""Backbones, the GPT-2 head and adapters."""
