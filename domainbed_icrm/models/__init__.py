"""Models in a user's hands: predicting, matching them with data, and exporting."""
