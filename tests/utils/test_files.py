from pathlib import Path

from kdtool.utils.files import list_files, write_atomically, write_text


def test_write_atomically_merges_into_existing_directory():
    for name in ("model/weights", "model/.git/HEAD"):
        write_text(Path(name), "old")
    with write_atomically(Path("model")) as directory:
        for name in ("weights", "nested/config"):
            write_text(directory / name, "new")
    contents = {str(file): file.read_text() for file in list_files(Path())}
    assert contents == {"model/weights": "new", "model/nested/config": "new", "model/.git/HEAD": "old"}
