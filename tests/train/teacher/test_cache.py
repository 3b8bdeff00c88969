import sqlite3
import subprocess
import sys
from tempfile import mkdtemp

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kdtool.train.teacher.cache import SignalCache, get_file_size, list_cache_files
from tests.support import run_cli


def test_cache_evicts_oldest_teacher_and_can_be_cleared():
    for name in "abc":
        SignalCache(name, 1e6).write_values([("key", name.encode() * 400_000)])
    assert sum(map(get_file_size, list_cache_files())) <= 1e6
    assert [SignalCache(name, 1e6).read_values(["key"]).get("key", b"")[:1] for name in "cba"] == [
        b"c",
        b"b",
        b"",
    ]
    run_cli("cache", "--clear")
    assert list_cache_files() == []


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda raw: raw.replace(b"signal!", b"changed"), lambda raw: raw[:99], bytes.swapcase]
)
def test_corrupt_cache_misses_and_refills(corrupt_bytes):
    cache = SignalCache("a", 1e6)
    cache.write_values([("key", b"signal!")])
    cache.close()
    cache.file.write_bytes(corrupt_bytes(cache.file.read_bytes()))
    assert cache.read_values(["key"]) == {}
    cache.write_values([("key", b"signal!")])
    assert cache.read_values(["key"]) == {"key": b"signal!"}


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(
    st.lists(
        st.tuples(
            st.sampled_from("ab"), st.text("xy", max_size=2), st.binary(max_size=9), st.integers(1, 9999)
        )
    )
)
def test_cache_returns_written_value_or_misses_within_size_limit(monkeypatch, writes):
    monkeypatch.setenv("KDTOOL_CACHE", mkdtemp(dir="."))
    written, max_bytes = {}, 300_000
    for teacher, key, chunk, repeat_count in writes:
        written.setdefault((teacher, key), chunk * repeat_count)  # a key always maps to the same value
        SignalCache(teacher, max_bytes).write_values([(key, written[teacher, key])])
        assert sum(map(get_file_size, list_cache_files())) <= max_bytes + 4 * 16384  # SQLite's page overhead
    read_back = {
        pair: SignalCache(pair[0], max_bytes).read_values([pair[1]]).get(pair[1]) for pair in written
    }
    assert all(value in (None, written[pair]) for pair, value in read_back.items())
    assert not writes or any(value is not None for value in read_back.values())


def test_concurrent_processes_write_to_one_cache():
    script = (
        "import sys; from kdtool.train.teacher.cache import SignalCache; cache = SignalCache('a', 1e9)\n"
        "for n in range(100): cache.write_values([(f'{sys.argv[1]}{n}', b'%d' % n), (f'both{n}', b'%d' % n)])"
    )
    for process in [subprocess.Popen([sys.executable, "-c", script, name]) for name in "xy"]:
        assert process.wait() == 0
    expected = {f"{name}{n}": b"%d" % n for name in ("x", "y", "both") for n in range(100)}
    assert SignalCache("a", 1e9).read_values(list(expected)) == expected


def test_cache_full_of_other_images_is_emptied_and_reused(distill, teacher_batch_sizes):
    distill("--no-export")
    (file,) = list_cache_files()
    with sqlite3.connect(file) as connection:
        connection.execute("UPDATE signals SET key = 'other' || key, value = zeroblob(20000)")
    teacher_batch_sizes.clear()
    distill(
        "--no-export", "--epochs", 6, "--out", "second", "--set", f"cache.max_gb={get_file_size(file) / 1e9}"
    )
    assert sum(teacher_batch_sizes) <= 12 + 4 * 24  # each view once, not once per epoch
