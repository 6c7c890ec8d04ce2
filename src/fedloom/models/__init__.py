"""Built-in and user models."""
