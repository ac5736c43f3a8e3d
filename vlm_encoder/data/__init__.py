"""Every dataset format to one `Sample`; validation, splits and samplers."""
