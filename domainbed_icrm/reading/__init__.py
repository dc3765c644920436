"""A user's tables, arrays, texts and image folders, on their way to `Domains`."""
