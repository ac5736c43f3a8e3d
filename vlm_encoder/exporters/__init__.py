"""Export to built-in transformers classes and to GGUF."""
