"""Training jobs, checkpoints, sweeps and launchers."""
