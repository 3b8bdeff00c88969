"""Export, quantization, latency measurement and gates."""
