"""Differential privacy's noise, accounting and budgets, and measurements of what a model gives away."""
