"""The learning algorithms, one file per method."""
