"""Reading datasets from files and other sources."""
