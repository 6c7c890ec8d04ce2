"""Puts the parts of a job together and runs its rounds."""
