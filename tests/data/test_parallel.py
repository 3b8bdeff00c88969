import signal
import subprocess
import sys
import weakref

import numpy as np
import pytest

from kdtool.data.parallel import map_in_processes
from kdtool.utils.errors import InputError


@pytest.fixture(autouse=True)
def _use_two_cpus(monkeypatch):
    monkeypatch.setattr("kdtool.data.parallel.count_usable_cpus", lambda: 2)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_workers_exit_with_parent(signal_number):
    script = (
        "import signal, time; from kdtool.data import parallel; parallel.count_usable_cpus = lambda: 2\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background job inherits SIG_IGN
        "for _ in parallel.map_in_processes(time.sleep, [0.001] * 300_000): print(flush=True)"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal_number)
        process.communicate(timeout=60)  # returns only after every worker has closed stdout
    assert process.returncode == -signal_number


def test_killed_worker_raises_input_error():
    with pytest.raises(InputError, match="memory"):
        list(map_in_processes(signal.raise_signal, [signal.SIGKILL] * 5000))


@pytest.mark.parametrize("item_count", [600, 5000], ids=["threads", "processes"])
def test_map_in_processes_preserves_order_and_releases_results(item_count):
    previous = None
    for index, result in enumerate(map_in_processes(lambda item: np.array([item]), range(item_count))):
        assert result[0] == index
        assert previous is None or previous() is None
        previous = weakref.ref(result)
    assert index == item_count - 1
