format: 1
methods:
  tat:
    weight: 0.1
    queries: student
    scaled: true
    patches: 8
    group: 4
    anchor_kernel: 4
    anchor_weight: 0.5
  kd:
    weight: 0.5
    temperature: 4.0
    standardise: false
seed: 0
data:
  path: scenes
  unlabelled: null
  holdout: 0.2
  seed: 0
teacher:
  model: model
  size: 32
  mean: null
  std: null
  decoder: light
  layers: []
  adapt: head
  trust: full
  finetune_epochs: 12
  finetune_learning_rate: 5.0e-05
student:
  model: model
  size: 32
  mean: null
  std: null
  decoder: null
  layers: []
  pretrained: true
  centre: null
  drop_path: 0.0
views:
  count: 6
  jitter: 0.0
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
  head_rate: 1.0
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
  pixel_balance: 0.5
  mixed_precision: true
  compile: null
cache:
  enabled: true
  max_gb: 20.0
