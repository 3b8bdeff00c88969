import io
import tarfile
from pathlib import Path

import pytest
from webdataset.tariterators import group_by_keys, tar_file_expander

from kdtool.data.file_content import read_content
from kdtool.data.readers.webdataset import read_shards
from kdtool.utils.errors import InputError
from tests.support import COLORS, run_cli


def write_members(file, members):
    with tarfile.open(file, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_shard(file, images):
    members = []
    for index, image in enumerate(images):
        label = str(list(COLORS).index(image.parent.name)).encode()
        members += [(f"{index}.cls", label), (f"{index}.png", image.read_bytes())]
    write_members(file, members)


def read_members(members):
    """Write a shard, and return the content and label of each of its samples."""
    write_members("a.tar", members)
    records = read_shards(Path("a.tar"), [Path("a.tar")])
    return [(read_content(record.path, record.archive_member), record.label) for record in records]


def test_shards_train_same_student_as_image_folder(distill, data):
    Path("shards").mkdir()
    Path("shards/classes.txt").write_text("\n".join(COLORS))
    train = sorted(data.glob("train/*/*"))
    write_shard("shards/set-train-0.tar", train[:10])
    write_shard("shards/set-train-1.tar", train[10:])
    write_shard("shards/set-validation-0.tar", sorted(data.glob("val/*/*")))
    distill("--no-export", "--out", "expected")
    distill("--no-export", "--data", "shards")
    assert len({Path(run, "student/model.safetensors").read_bytes() for run in ("run", "expected")}) == 1
    assert run_cli("eval", "run", "--data", "shards", "--json").json["images"] == 12

    content = Path("shards/set-train-0.tar").read_bytes()
    for length in (700, 1024, 3000):
        Path("shards/set-train-0.tar").write_bytes(content[:length])
        assert "set-train-0.tar" in run_cli("eval", "run", "--data", "shards", code=2).stderr


def test_read_shards_matches_webdataset_library():
    members = [("__meta__/0.jpg", b"metadata")]
    for index in range(9):
        key = f"v1.0/{index % 3}"
        members += [
            (f"{key}.seg.png", b"mask"),
            (f"{key}.JPG", b"%d" % index),
            (f"{key}.cls", b"0%d\n" % (index // 3)),
        ]
    actual = read_members(members)
    with Path("a.tar").open("rb") as stream:
        samples = list(group_by_keys(tar_file_expander([{"url": "a.tar", "stream": stream}])))
    assert len(actual) == 9 and actual == [(sample["jpg"], str(int(sample["cls"]))) for sample in samples]


@pytest.mark.parametrize(
    ("field", "content"), [("cls", b"-1"), ("json", b'{"label": null}'), ("json", b'{"label": -1}')]
)
def test_null_and_negative_labels_are_not_classes(field, content):
    members = [("0.jpg", b"a"), ("0.json", b'{"label": 0}'), ("1.jpg", b"b"), (f"1.{field}", content)]
    assert read_members(members) == [(b"a", "0")]


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("0.jpg", b""), ("0.jpg", b"")], "twice in one sample"),
        ([("0.left.jpg", b""), ("0.right.jpg", b"")], "several images"),
        ([("0.jpg", b""), ("0.json", b'{"label": [1, 2]}')], "several labels"),
        ([("0.jpg", b""), ("0.cls", b"1"), ("1.jpg", b"")], "has no .cls file"),
        ([("0.jpg", b""), ("1.jpg", b""), ("0.cls", b"0"), ("1.cls", b"1")], "has no .cls file"),
    ],
)
def test_read_shards_rejects_ambiguous_samples(members, message):
    with pytest.raises(InputError, match=message):
        read_members(members)
