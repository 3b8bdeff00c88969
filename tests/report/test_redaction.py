import pytest

from kdtool.report.redaction import redact_text, redact_value


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("/home/ann/my models/vit", "vit"),
        ("~/models/vit", "vit"),
        ("/home/ann@corp/vit", "vit"),
        ("local-dir:/home/ann/vit", "local-dir:vit"),
        ("resnet50@/home/ann/best.pt", "resnet50@best.pt"),
        (r"C:\Users\ann\data", "data"),
        ("hf-hub:timm/resnet18", "hf-hub:timm/resnet18"),
        ("runs/flowers", "runs/flowers"),
    ],
)
def test_redact_value_keeps_last_component(value, expected):
    assert redact_value(value) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Skipped /home/ann lee/data/red/0.png: truncated", "Skipped data/red/0.png: truncated"),
        ("Skipped '/mnt/ann's disk/0.png', '/mnt/b/1.png'.", "Skipped '0.png', '1.png'."),
        ("Cannot load /tmp/x/teacher.onnx (see:/tmp/x/log)", "Cannot load teacher.onnx (see:log)"),
        ("3 / 4 images/s, https://example.org/a/b, 'a/b'", "3 / 4 images/s, https://example.org/a/b, 'a/b'"),
    ],
)
def test_redact_text_removes_absolute_directories(text, expected):
    assert redact_text(text, ["/home/ann lee/data"]) == expected
