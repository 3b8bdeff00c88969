import os
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

# huggingface_hub reads its endpoint on import, so each command needs a new process.
CLI_WITHOUT_RETRY_DELAY = "import time; time.sleep = lambda _: None; from kdtool.cli import main; main()"


@contextmanager
def serve_mock_hub(status, headers):
    """Yield the URL of a local server that sends `status`, `headers` and no body for every request."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def get_eval_error(model_name, data, endpoint, offline=False):
    variables = {"HF_ENDPOINT": endpoint, "HF_HOME": "home", "HF_HUB_CACHE": "hub", "NO_PROXY": "127.0.0.1"}
    # The user's own hub settings, such as a token or a timeout, must not reach the mock.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    result = subprocess.run(
        [sys.executable, "-c", CLI_WITHOUT_RETRY_DELAY, "eval", model_name, "--data", data],
        env=environment | variables | {"HF_HUB_OFFLINE": str(int(offline))},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 2 and "Traceback" not in result.stderr, result.stderr
    return " ".join(result.stderr.split())


@pytest.mark.parametrize("offline", [False, True], ids=["truncated", "offline"])
def test_failed_download_reports_connection(data, offline):
    with serve_mock_hub(
        200, {"Content-Length": "1000", "ETag": '"a"', "X-Repo-Commit": "a" * 40}
    ) as endpoint:
        assert "connection" in get_eval_error("resnet18", data, endpoint, offline)


@pytest.mark.parametrize(("model_name", "status"), [("owner/gated-model", 401), ("resnet18", 403)])
def test_gated_repository_reports_hub_reason(data, model_name, status):
    reason = "Your request to access this model is awaiting a review."
    with serve_mock_hub(status, {"X-Error-Code": "GatedRepo", "X-Error-Message": reason}) as endpoint:
        error = get_eval_error(model_name, data, endpoint)
    assert reason in error and "HF_TOKEN" in error
