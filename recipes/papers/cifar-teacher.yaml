# A CIFAR teacher from scratch, on STKD's schedule.
# Published for STKD's prior teacher on CIFAR-100: 76.35%. We have not reproduced it; this network is our choice.
student: {model: wrn_40_2, size: 32, pretrained: false}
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
