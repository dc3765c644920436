"""Tables and their notes, from selected checkpoints."""
