"""The trainer, checkpoints, the feature cache and the warm start."""
