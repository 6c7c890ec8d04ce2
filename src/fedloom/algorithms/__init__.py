"""Federated algorithms, one file for each paper."""
