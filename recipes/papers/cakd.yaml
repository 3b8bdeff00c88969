# CAKD (Liu et al., 2022) on ImageNet: the paper's method with the weights of the authors' code.
# Published for that code: ViT-B/16 -> ResNet-50, 76.21% top-1 (73.82% alone). We have not reproduced it.
methods:
  cakd: {}
teacher: {model: vit_b, size: 224}
student: {model: resnet50, size: 224, pretrained: false}
views: {count: null, resize: crop, flip: true, min_area: 0.08, rotation: 10.0, centre: 0.875}
augment: {policy: trivial, erasing: 0.1, mixup: 0.2}
train:
  epochs: 120
  batch_size: 256
  optimiser: sgd
  learning_rate: 0.1
  weight_decay: 2.0e-5
  warmup: 0.0417  # 5 epochs
