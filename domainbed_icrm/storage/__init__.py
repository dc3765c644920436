"""The files in which models and resume points are kept."""
