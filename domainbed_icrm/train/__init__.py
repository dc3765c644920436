"""Training one algorithm on one dataset, with or without a job folder."""
