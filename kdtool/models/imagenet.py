"""Class names for models that were pretrained on ImageNet."""

from collections import Counter

from timm.data import ImageNetInfo, infer_imagenet_subset

from kdtool.models.metadata import ModelMetadata


def add_imagenet_classes(metadata: ModelMetadata) -> ModelMetadata:
    """Name numbered outputs after the ImageNet subset of that size, if any; synsets and indices are aliases."""
    if not (subset := infer_imagenet_subset({"num_classes": len(metadata.classes)})):
        return metadata
    info = ImageNetInfo(subset)
    synsets = info.label_names()
    lemmas = [info.label_name_to_description(synset).partition(",")[0] for synset in synsets]
    counts = Counter(lemmas)  # a lemma, such as "crane", may name several classes
    names = [
        lemma if counts[lemma] == 1 else f"{lemma} ({synset})"
        for lemma, synset in zip(lemmas, synsets, strict=True)
    ]
    return metadata.with_classes(names).model_copy(update={"aliases": [synsets, metadata.classes]})
