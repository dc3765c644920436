"""Figures, from selected checkpoints."""
