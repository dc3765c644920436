"""What everything else is built on: tasks, predictors, records and the registry."""
