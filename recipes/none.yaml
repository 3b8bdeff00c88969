# No teacher: train on the labels alone. For a baseline, or to train a teacher.
views:
  count: null
train:
  batch_size: auto
  head_rate: 0.3
  pixel_balance: 0.5
