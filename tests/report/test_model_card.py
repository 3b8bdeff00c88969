import re
from pathlib import Path

from huggingface_hub import ModelCard


def test_model_card_has_working_example_and_no_local_directory(classification_run):
    card = ModelCard.load(classification_run / "student/README.md")
    assert (card.data.pipeline_tag, card.data.library_name) == ("image-classification", "timm")
    local_directory = str(classification_run.parents[1]).encode()
    assert all(
        local_directory not in file.read_bytes() for file in (classification_run / "student").iterdir()
    )
    code, namespace = re.findall(r"```python\n(.*?)```", card.text, re.S)[0], {}
    exec(code.replace("THIS_DIRECTORY", str(classification_run / "student")), namespace)
    assert namespace["classes"] == ["blue", "green", "red"]


def test_model_card_imports_architecture_that_timm_lacks(distill):
    distill("--student", "resnet20", "--no-export", "--epochs", 1)
    distill("--student", "run", "--out", "second", "--no-export", "--epochs", 1)
    assert "import kdtool.models.cifar" in Path("second/student/README.md").read_text()
