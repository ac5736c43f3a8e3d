"""Files and dataset objects to streams of records, and records to conversations."""
