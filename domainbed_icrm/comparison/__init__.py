"""Whether context helps on a user's data, and with which method."""
