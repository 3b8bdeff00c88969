# A distillation token that learns the teacher's class: for a ViT student.
methods:
  deit: {}
views:
  jitter: 0.3
train:
  label_weight: 0.5
