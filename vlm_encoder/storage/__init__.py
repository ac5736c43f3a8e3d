"""Atomic writes, hashes, model sources and the sharded tensor store."""
