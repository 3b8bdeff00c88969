# Hinton's soft targets: the classic baseline. Needs only the teacher's logits.
methods:
  kd: {weight: 0.9}
views:
  jitter: 0.3
train:
  label_weight: 0.1
  pixel_balance: 0.5
