"""Columns to batches, losses and scores."""
