# For NPUs and CPUs with fast INT8: `default`, trained under 8-bit rounding and exported fully in INT8.
methods:
  kd: {temperature: 4.0}
  embedding: {weight: 16.0, reuse_head: true}
  qat: {}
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
