"""Datasets: reading, column type inference, preprocessing and train/validation/test splits."""
