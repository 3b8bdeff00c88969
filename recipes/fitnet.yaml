# Regress one of the teacher's feature maps: the classic feature baseline.
methods:
  fitnet: {weight: 2.0, stage: stage4, standardise: true}
views:
  count: 6  # feature maps rule out jitter, and fewer views overfit
