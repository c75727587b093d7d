"""Environments that the algorithm files find by name, without importing this package."""
