# A second teacher learns beside the student, at about twice the cost.
methods:
  # The paper gives it the first teacher's architecture, which can cost many times the student.
  stkd: {posterior: student, block_weight: 0.01, logit_weight: 0.03}
views:
  jitter: 0.3
