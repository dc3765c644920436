"""The attention figure, for use in Python."""

from domainbed_icrm.report.figures.attention import draw_attention

__all__ = ["draw_attention"]
