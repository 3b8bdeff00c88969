# Decoupled soft targets: for many classes and a confident teacher.
methods:
  dkd: {others_weight: 2.0}
views:
  jitter: 0.3
