# STKD (Su et al., 2022) on CIFAR. Train its prior teacher first, with papers/cifar-teacher.
# Published on CIFAR-100: 2.7 points over the student alone, from a prior of 76.35%. We have not reproduced it.
# We found no published block and logit weights: those, and this student, are our choice.
methods:
  stkd: {}
student: {model: wrn_16_2, size: 32, pretrained: false}
views: {count: null, resize: crop, flip: true, min_area: 1.0, shift: 0.125}
train:
  epochs: 200
  batch_size: 128
  optimiser: sgd
  learning_rate: 0.1
  weight_decay: 0.0005
  warmup: 0.0
  milestones: [0.3, 0.6, 0.8]
  milestone_factor: 0.2
  label_smoothing: 0.0
