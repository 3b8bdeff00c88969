# DeiT (Touvron et al., 2021) on ImageNet, with hard distillation.
# Published: RegNetY-16GF -> DeiT-Ti, 74.5% top-1 (72.2% alone). We have not reproduced it.
# For the soft form: --set methods.deit="{soft: true, weight: 0.1}" --set train.label_weight=0.9
methods:
  deit: {}
teacher: {model: regnety_160.deit_in1k, size: 224}
student: {model: deit_tiny_patch16_224, size: 224, pretrained: false, drop_path: 0.1}
views: {count: null, resize: crop, flip: true, min_area: 0.08, centre: 0.875}
augment: {policy: randaugment, erasing: 0.25, mixup: 0.8, cutmix: 1.0}
train:
  epochs: 300
  batch_size: 1024
  repeats: 3
  learning_rate: 0.001  # 5e-4 for every 512 images
  final_learning_rate: 1.0e-5
  weight_decay: 0.05
  warmup: 0.0167  # 5 epochs
  label_weight: 0.5
