"""What `scripts/compare run` runs."""
