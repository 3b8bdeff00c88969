# Teach each stage through its own classifier: for teacher and student of unlike families.
methods:
  ofa: {temperature: 2.0, exits_weight: 0.1}
views:
  jitter: 0.3
