"""A failed download names its true cause. A server on this machine stands in for the hub."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from safetensors.torch import save

from tests.support import ROOT, as_args

timm = pytest.importorskip("timm")
NAME = "test_resnet.r160_in1k"


class Hub(BaseHTTPRequestHandler):
    """Answers every request with the server's `status`, and with its `weights` if that is 200."""

    def do_HEAD(self):
        body = self.server.weights if self.server.status == 200 else b""
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("Retry-After", "0")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.weights, server.status = save(timm.create_model(NAME).state_dict()), 200
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_rate_limit_and_a_truncated_cache_file_are_named(hub, photos):
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "no_proxy": "127.0.0.1"}
    environment |= {"HF_HOME": os.path.abspath("home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
    flags = ["--data", photos, "--arch", f"timm/{NAME}", "--pretrained", "--image-size", 32]
    flags += ["--max-steps", 1, "--num-workers", 0, "--no-cuda", "--save"]

    def start(run):
        command = as_args(sys.executable, ROOT / "train.py", *flags, run)
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)

    hub.status = 429
    limited = start("limited")
    assert limited.returncode == 2 and "HTTP 429" in limited.stderr.splitlines()[-1]

    hub.status = 200
    assert start("first").returncode == 0
    folder = Path(f"home/hub/models--timm--{NAME}").absolute()
    (cached,) = folder.glob("snapshots/*/model.safetensors")
    cached.chmod(0o644)
    os.truncate(cached, 1000)
    truncated = start("truncated")
    assert truncated.returncode == 2 and f"{cached} in the hub's cache is cut" in truncated.stderr

    assert f"Delete {folder}," in truncated.stderr
    shutil.rmtree(folder)
    assert start("mended").returncode == 0
