# As deit, but the token learns the teacher's probabilities.
methods:
  deit: {soft: true}
views:
  jitter: 0.3
train:
  label_weight: 0.5
