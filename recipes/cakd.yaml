# Cross-architecture distillation: from a transformer into a CNN.
methods:
  cakd: {ramp: [0.0, 0.1], values_weight: 0.005}
views:
  count: 6  # feature maps rule out jitter, and fewer views overfit
