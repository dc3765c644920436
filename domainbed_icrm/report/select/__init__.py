"""From runs to rows, chosen checkpoints and numbers."""
