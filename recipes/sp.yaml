# Match which images in a batch look alike: a baseline that needs no projector.
methods:
  sp: {weight: 50.0}
views:
  count: 6  # feature maps rule out jitter, and fewer views overfit
