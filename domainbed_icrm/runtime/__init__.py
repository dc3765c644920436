"""Devices, processes, random state, atomic files and hashes."""
