# Match where each stage is most active: a baseline for two CNNs.
methods:
  at: {weight: 1.0}
views:
  count: 6  # feature maps rule out jitter, and fewer views overfit
