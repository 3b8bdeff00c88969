"""The training device, distributed processes and CPU kernels."""
