# TaT (Lin et al., 2022) on ImageNet, as in the authors' code.
# Published: ResNet-34 -> ResNet-18, 72.41% top-1. We have not reproduced it.
methods:
  tat: {weight: 0.1}
  kd: {weight: 0.5, temperature: 1.0}
teacher: {model: resnet34.tv_in1k, size: 224}
student: {model: resnet18.tv_in1k, size: 224}  # the authors start from pretrained weights too
views: {count: null, resize: crop, flip: true, min_area: 0.08, centre: 0.875}
train:
  epochs: 100
  batch_size: 2048
  learning_rate: 0.0016
  weight_decay: 0.0005
  warmup: 0.0
  milestones: [0.3, 0.6, 0.9]
  label_weight: 0.5
  label_smoothing: 0.0
