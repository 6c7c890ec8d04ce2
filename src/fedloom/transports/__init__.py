"""Moves bytes between processes and machines. Knows nothing of tensors."""
