"""Saving and loading a model's parts, importing released VLMs, and Hub upload."""
