"""The contracts: tasks, predictors, metrics and the schema of a record."""
