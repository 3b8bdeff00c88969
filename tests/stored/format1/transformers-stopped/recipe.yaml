format: 1
methods:
  kd:
    weight: 1.0
    temperature: 4.0
    standardise: false
  embedding:
    weight: 16.0
    reuse_head: true
seed: 0
data:
  path: data
  unlabelled: null
  holdout: 0.2
  seed: 0
teacher:
  model: transformers-model
  size: 32
  mean: null
  std: null
  decoder: null
  layers: []
  adapt: finetune
  trust: earned
  finetune_epochs: 2
  finetune_learning_rate: 5.0e-05
student:
  model: model
  size: 32
  mean: null
  std: null
  decoder: null
  layers: []
  pretrained: true
  centre: 0.875
  drop_path: 0.0
views:
  count: 2
  jitter: 0.3
  min_area: 0.5
  shift: 0.0
  flip: true
  rotation: 0.0
  centre: 1.0
  seed: 0
augment:
  policy: null
  erasing: 0.0
  mixup: 0.0
  cutmix: 0.0
train:
  epochs: 12
  min_steps: 0
  batch_size: 4
  repeats: 1
  optimiser: adamw
  learning_rate: 0.02
  transformer_rate: 0.2
  head_rate: 0.3
  final_learning_rate: 0.0
  warmup: 0.1
  milestones: []
  milestone_factor: 0.1
  weight_decay: 0.02
  final_weight_decay: null
  clip: null
  clip_each_tensor: false
  label_weight: 0.5
  label_smoothing: 0.1
  pixel_balance: 0.0
  mixed_precision: true
  compile: null
cache:
  enabled: true
  max_gb: 20.0
