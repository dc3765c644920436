"""A user's tables, arrays and texts: files, frames and arrays all go through `reading`."""
