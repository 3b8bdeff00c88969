# No teacher: the student and a peer teach each other.
methods:
  dml: {weight: 0.5, pretrained: true}
views:
  count: null
