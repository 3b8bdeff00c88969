"""INT8 and fp16 conversion, and its validation."""
