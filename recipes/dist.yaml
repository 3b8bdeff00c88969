# Match correlations, not probabilities: for a teacher far stronger than the student.
methods:
  dist: {temperature: 4.0}
views:
  jitter: 0.3
