"""Job folders, sweeps and launchers."""
