# Start here: soft targets, a match of the teacher's embedding, and the teacher's own classifier.
methods:
  kd: {temperature: 4.0}
  embedding: {weight: 16.0, reuse_head: true}
teacher:
  trust: earned
student:
  centre: 0.875
views:
  jitter: 0.3
train:
  label_weight: 0.5
  batch_size: auto
  head_rate: 0.3
  pixel_balance: 0.5
