"""The region format of docs/regions.md."""
