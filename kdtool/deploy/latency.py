"""Measure the latency of exported files, locally or on a device."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from kdtool.data.image_size import to_image_size
from kdtool.deploy.ssh import SshRunner
from kdtool.results import Latency
from kdtool.runtimes.benchmark import Measurement, ModelFile, time_files
from kdtool.runtimes.onnx_stats import compute_graph_stats


@dataclass(frozen=True)
class LatencyBenchmark:
    threads: int | None = None
    provider: str = "cpu"
    seconds: float = 3.0  # per model
    remote: SshRunner | None = None
    memory: bool = False
    profile: bool = False

    def check_availability(self) -> None:
        """Raise `InputError` if the device or the provider is unavailable."""
        self._time_files([])

    def _time_files(self, files: Sequence[ModelFile]) -> list[Measurement]:
        options = {key: value for key, value in asdict(self).items() if key != "remote"}
        return (self.remote.time_files if self.remote else time_files)(files, **options)

    def measure_files(
        self, files: Mapping[str, Path], sizes: Mapping[str, int | None] | None = None
    ) -> list[Latency]:
        """Time `files`, keyed by display name. `sizes` are `--size` values for a dynamic height and width."""
        sizes = sizes or {}
        measurements = self._time_files(
            [(str(path), to_image_size(sizes.get(name))) for name, path in files.items()]
        )
        host = self.remote.host if self.remote else None
        latencies = []
        for (name, path), measurement in zip(files.items(), measurements, strict=True):
            stats = compute_graph_stats(path, measurement.pop("shapes"))
            latencies.append(Latency(path=name, host=host, **asdict(stats), **measurement))
        return latencies
