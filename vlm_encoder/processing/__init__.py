"""Images and chat messages to tensor batches. Nothing here holds weights."""
