"""Thin wrappers over cryptographic libraries. Nothing here reads a file or a socket."""
