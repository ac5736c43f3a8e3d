"""Prompt embeddings to completions: the KV cache, greedy and beam search, streaming and conversations."""
