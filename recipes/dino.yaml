# No labels: learn an embedding model, alone or from a --teacher.
methods:
  dino:
    prototypes: 256
    hidden: 256
    bottleneck: 32
    batch_norm: true
    balancing: 3
    frozen_epochs: null
    global_area: [0.5, 1.0]
    local_crops: 2
    local_area: [0.2, 0.5]
    local_size: 0.6
views:
  count: null
train:
  epochs: 30
  learning_rate: 0.002
  final_learning_rate: 1.0e-6
  weight_decay: 0.04
  clip: 3.0
  clip_each_tensor: true
