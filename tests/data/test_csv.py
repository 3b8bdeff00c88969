from pathlib import Path

import pytest

from kdtool.data.readers.csv import read_csv
from kdtool.utils.errors import InputError
from tests.support import load_test_dataset, write_images


@pytest.fixture
def expected_rows():
    """Write two images, and return their paths and labels."""
    write_images(Path("im"), (9, 9, 9), 2, 0)
    return [(Path("im/0.png"), "007"), (Path("im/1.png"), "café")]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nim/0.png,007\nim/1.png,café\n",
        "\ufeffPath ; LABEL\r\nim/0.png;007\r\n;\r\nim\\1.png; cafe\u0301 \r\n",
        "My photos, 2026\n\nid\tlabel\tpath\n1\t007\tim/0.png\n2\tcafé\tim/1.png",
        'path,label,note\nim/0.png,007,"blurry,\nretake, see im/1.png"\nim/1.png,café,\n',
        'sep=,\n"path", "label",\n"im/0.png", "007",\npath,label,\n"im/1.png","café",\n',
    ],
)
def test_read_csv_accepts_dialects(expected_rows, text):
    Path("l.csv").write_bytes(text.encode())
    assert [(record.path, record.label) for record in read_csv(Path("l.csv"))] == expected_rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"im/0.png,a\n", "header row"),
        (b"path,label\nim/0.png,a\nim/9.png,b\n", "row 3: there is no file 'im/9.png'"),
        (b"path,label\nim/0.png,\n", "row 2 needs a one-line label"),
        (b'path,label\nim/0.png,"a\nim/1.png,b\n', "row 2 has an unclosed quote"),
        (b'path\tlabel\tnote\nim/0.png\ta\t"\nim/1.png\tb\t"\n', "row 2 has an unclosed quote"),
        (b"path,label\nim/0.png,a\nim/1.png,#N/A\n", "row 3 needs a one-line label"),
        (b"path,label\nim/0.png,1\nim/1.png,1.0\n", "'1' and '1.0'"),
        (b"path,label\nim/0.png,tabby, cat\n", "more cells"),
        (b"path,label\nim/0.png,Cat\nim/1.png,cat\n", "'Cat' and 'cat'"),
        (b"path,label,split\nim/0.png,a,dev\n", "split is 'dev'"),
        (b"path,label\nim/0.png,caf\xe9\n", "not UTF-8"),
    ],
)
def test_read_csv_reports_cause_of_error(expected_rows, content, message):
    Path("l.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_csv(Path("l.csv"))


def test_csv_matches_image_folder(data):
    rows = [f"{path},{path.parent.name},{path.parent.parent.name}" for path in data.glob("*/*/*")]
    Path("l.csv").write_text("\n".join(["path,label,split", *rows]))
    actual, expected = load_test_dataset(Path("l.csv")), load_test_dataset(data)
    assert [sample.digest for sample in actual.train] == [sample.digest for sample in expected.train]
    assert actual.compute_fingerprint() == expected.compute_fingerprint()


@pytest.mark.parametrize(("file_stem", "cell"), [("caf\u00e9", "cafe\u0301"), ("cafe\u0301", "caf\u00e9")])
def test_read_csv_resolves_paths_in_either_unicode_form(file_stem, cell):
    Path(f"{file_stem}.png").touch()
    Path("a.csv").write_text(f"path,label\n{cell}.png,{cell}", encoding="utf-8")
    assert [(record.path.exists(), record.label) for record in read_csv(Path("a.csv"))] == [
        (True, "caf\u00e9")
    ]


def read_labels(labels):
    rows = ["path,label"]
    for index, label in enumerate(labels):
        Path(f"{index}.png").touch()
        rows.append(f'{index}.png,"{label}"')
    Path("l.csv").write_text("\n".join(rows))
    return [record.label for record in read_csv(Path("l.csv"))]


@pytest.mark.parametrize(
    "labels",
    [
        ["cat", "cat;dog"],
        ["cat|dog", "dog|bird"],
        ["cat", "dog", "cat, dog"],
        ["clear primary", "primary", "clear", "haze primary water", "cloudy"],
        ["['cat', 'dog']", "['cat']"],
    ],
)
def test_read_csv_rejects_several_labels_in_one_cell(labels):
    with pytest.raises(InputError, match="several labels for one image"):
        read_labels(labels)


@pytest.mark.parametrize(
    "labels",
    [
        ["dog", "hot dog", "not hot dog"],
        ["tench, Tinca tinca", "maillot", "maillot, tank suit"],
        ["red car", "blue car", "red van", "blue van"],
        ["animal|cat", "animal|dog"],
        ["T-shirt/top", "Shirt", "Ankle boot"],
    ],
)
def test_read_csv_accepts_compound_class_names(labels):
    assert read_labels(labels) == labels


def test_read_csv_rejects_repeated_rows_with_different_labels(expected_rows):
    Path("l.csv").write_text("path,label\nim/0.png,a\nim/0.png,b\nim/1.png,a\nim/1.png,c")
    with pytest.raises(InputError, match="different labels for 2 images"):
        read_csv(Path("l.csv"))
