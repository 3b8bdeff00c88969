import json

import pytest


def test_tensorboard_logs_loss_of_each_epoch(classification_run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(classification_run / "tensorboard/student")).Reload().Scalars("loss")
    losses = [
        json.loads(line)["loss"] for line in (classification_run / "metrics.jsonl").read_text().splitlines()
    ]
    assert [event.value for event in events] == pytest.approx(losses)
