"""Data set readers, image decoding, splits, duplicate detection and preprocessing."""
