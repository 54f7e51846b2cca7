import json
import runpy
import shutil
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import uvicorn

from hf_incremental import Predictor
from tests.serving.conftest import TEXTS

SCRIPT = Path(__file__).parents[2] / "examples" / "serve.py"


@pytest.fixture
def post(calibrated, exported, tmp_path):
    shutil.copytree(exported(calibrated("ssfn")), tmp_path / "served")
    app = runpy.run_path(SCRIPT)["create_app"](tmp_path / "served")
    server, opener = uvicorn.Server(uvicorn.Config(app, log_level="error")), build_opener(ProxyHandler({}))
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def send(path, body=None):
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/{path}"
            with opener.open(Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})) as reply:
                return json.load(reply)

        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        yield send
        server.should_exit = True
        thread.join()


def test_a_new_version_is_swapped_in_under_load(post, calibrated, exported, tmp_path):
    folders = [exported(calibrated(name)) for name in ("ssfn", "classification")]
    versions, done = [Predictor(folder)(TEXTS[:3]) for folder in folders], threading.Event()

    def load():
        # A failed request raises, and so does an answer of neither version.
        seen = [versions.index(post("predict", TEXTS[:3]))]
        while not done.is_set():
            seen.append(versions.index(post("predict", TEXTS[:3])))
        return [*seen, versions.index(post("predict", TEXTS[:3]))]

    with ThreadPoolExecutor(4) as pool:
        clients = [pool.submit(load) for _ in range(4)]
        try:
            time.sleep(0.3)
            shutil.copy(folders[1] / "model.onnx", tmp_path / "served")
            with pytest.raises(HTTPError, match="409"):
                post("reload")
            shutil.copytree(folders[1], tmp_path / "served", dirs_exist_ok=True)
            post("reload")
        finally:
            done.set()
    seen = [client.result() for client in clients]
    assert all(one == sorted(one) and one[-1] == 1 for one in seen) and any(one[0] == 0 for one in seen)
