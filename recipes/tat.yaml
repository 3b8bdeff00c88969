# Target-aware Transformer: match final feature maps whose positions do not line up.
methods:
  tat: {scaled: true}
  kd: {weight: 0.5, temperature: 4.0}
views:
  count: 6  # feature maps rule out jitter, and fewer views overfit
train:
  label_weight: 0.5
  pixel_balance: 0.5
