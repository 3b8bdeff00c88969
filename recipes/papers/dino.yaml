# DINO (Caron et al., 2021) on ImageNet, at the defaults of the authors' code.
# Published, for longer training: ViT-S/16, 74.5% k-NN and 77.0% linear. We have not reproduced it.
methods:
  dino: {prototypes: 65536, momentum: 0.996}
student: {model: vit_small_patch16_224, size: 224, pretrained: false, drop_path: 0.1}
views: {count: null, resize: crop, flip: true, centre: 0.875}
train:
  epochs: 100
  batch_size: 512
  learning_rate: 0.001  # 5e-4 for every 256 images
  final_learning_rate: 1.0e-6
  weight_decay: 0.04
  final_weight_decay: 0.4
  clip: 3.0
  clip_each_tensor: true
