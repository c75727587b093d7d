"""Benchmarking for the jitrl algorithm files: grids, reports, throughput and environments."""
