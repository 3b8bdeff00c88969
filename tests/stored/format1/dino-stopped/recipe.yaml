format: 1
methods:
  dino:
    weight: 1.0
    prototypes: 16
    hidden: 16
    bottleneck: 16
    local_crops: 2
    local_size: 0.6
    global_area:
    - 0.5
    - 1.0
    local_area:
    - 0.2
    - 0.5
    student_temperature: 0.1
    teacher_temperature:
    - 0.04
    - 0.04
    temperature_warmup: 0.1
    momentum: null
    centring: null
    centre_momentum: 0.9
    frozen_epochs: null
    batch_norm: true
    balancing: 3
seed: 0
data:
  path: data
  unlabelled: null
  holdout: 0.2
  seed: 0
teacher:
  model: null
  size: null
  mean: null
  std: null
  decoder: null
  layers: []
  adapt: head
  trust: full
  finetune_epochs: 5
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
  count: null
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
  learning_rate: 0.002
  transformer_rate: 0.2
  head_rate: 1.0
  final_learning_rate: 1.0e-06
  warmup: 0.1
  milestones: []
  milestone_factor: 0.1
  weight_decay: 0.04
  final_weight_decay: null
  clip: 3.0
  clip_each_tensor: true
  label_weight: 1.0
  label_smoothing: 0.1
  pixel_balance: 0.0
  mixed_precision: true
  compile: null
cache:
  enabled: true
  max_gb: 20.0
