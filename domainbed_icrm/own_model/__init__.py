"""The one way from a user's own model to a predictor, for `evaluate` and `adapt` alike."""
