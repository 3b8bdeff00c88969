"""Write each epoch's metrics as JSON lines, and for TensorBoard where that is installed."""

import json
from importlib.util import find_spec
from typing import Any

from kdtool.run_directory import RunDirectory
from kdtool.utils.files import write_text


class MetricLogger:
    def __init__(self, run: RunDirectory, name: str) -> None:
        self.file, self.logged_count = run.get_metrics_path(name), 0
        self.writer: Any = None
        if find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            run.remove_tensorboard_events(name)  # a resumed run writes its earlier epochs again
            self.writer = SummaryWriter(str(run.get_tensorboard_directory(name)))

    def write_history(self, history: list[dict[str, Any]]) -> None:
        write_text(self.file, "".join(f"{json.dumps(metrics)}\n" for metrics in history))
        for metrics in history[self.logged_count :] if self.writer else ():
            for name, value in metrics.items():
                if isinstance(value, float):
                    self.writer.add_scalar(name, value, metrics["epoch"])
        self.logged_count = len(history)

    def close(self) -> None:
        if self.writer:
            self.writer.close()
