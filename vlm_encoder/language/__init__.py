"""Loading, probing and running a causal LM."""
