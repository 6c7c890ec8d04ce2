"""Parties that hold different columns about the same rows. Each protocol is sequential code over a `Post`."""
