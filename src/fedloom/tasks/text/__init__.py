"""The tasks whose input is text."""
