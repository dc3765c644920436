"""Other people's models: torch modules, scikit-learn's and the hub's."""
