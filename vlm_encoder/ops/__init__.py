"""Optimized kernels, and every private torch call."""
