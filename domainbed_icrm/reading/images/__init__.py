"""A user's images: folders, list files and manifests."""
