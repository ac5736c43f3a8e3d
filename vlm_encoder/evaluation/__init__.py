"""Losses and metrics on a dataset."""
