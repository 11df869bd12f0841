"""What the hub's own client makes of a local server's refusals, and of a repository that lacks a file."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import huggingface_hub.constants
import pytest

from accel import PackageError
from accel.package import locate, open_package
from accel.package.source import locate_tokenizer
from tests.package.test_source import dump, hub, providers, variants  # noqa: F401


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A hub on this machine, which answers with its `refusal`. If `lists` is set, only downloads are refused."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            files = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in ("config.json", "model.onnx")]
            status, headers = (200, {}) if served.lists and "/tree/" in self.path else served.refusal
            body = json.dumps(files if status == 200 else {}).encode()
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    served = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=served.serve_forever, args=(0.01,)).start()
    client = huggingface_hub.HfApi(f"http://127.0.0.1:{served.server_port}", token=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", client.list_repo_files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", client.hf_hub_download)
    yield served
    served.shutdown()
    served.server_close()


@pytest.mark.parametrize("lists", [False, True])
@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (403, {}, r"refused access \(403\)"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated: accept its terms"),
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, r"refused access \(401\)"),
    ],
)
def test_a_refusal_mentions_logging_in(server, lists, status, headers, cause):
    server.lists, server.refusal = lists, (status, headers)
    place = "cannot download config.json" if lists else "is not a local path"
    with pytest.raises(PackageError, match=f"owner/name.*{place}.*{cause}.*log in with `hf auth login`"):
        locate("owner/name")


def test_missing_weights_list_the_files_present(variants, hub):  # noqa: F811
    hub.folder = variants
    (variants / "onnx/model_int8.onnx_data").unlink()
    missing = "owner/name has no onnx/model_int8.onnx_data, which onnx/model_int8.onnx names"
    with pytest.raises(PackageError, match=f"{missing}; its files are: onnx/model_bnb4.onnx, .*tokenizer.json"):
        locate("owner/name", file="model_int8.onnx")


def test_a_missing_graph_lists_the_files_present(providers, hub):  # noqa: F811
    hub.folder = providers
    (providers / "cpu/int4/tiny.onnx").rename(providers / "cpu/int4/other.onnx")
    with pytest.raises(PackageError, match=r"tiny.onnx is missing from owner/name; its files are: .*int4/other.onnx"):
        open_package(locate("owner/name", file="cpu/int4"))


def test_a_checkpoint_that_lacks_a_file_lists_the_first_of_many(tmp_path, hub):  # noqa: F811
    hub.folder = tmp_path / "repository"
    shards = [f"part-{index:02}.safetensors" for index in range(30)]
    for name in ("config.json", *shards[:-1]):
        dump(hub.folder / name, {})
    dump(hub.folder / "model.safetensors.index.json", {"weight_map": dict(enumerate(shards))})
    present = "; its files are: config.json, model.safetensors.index.json, part-00.* and 11 more$"
    with pytest.raises(PackageError, match=f"has no part-29.safetensors, which .*{present}"):
        locate("owner/name")
    assert hub.downloaded.isdisjoint(shards)
    with pytest.raises(PackageError, match=f"has no 'model.onnx'{present}"):
        locate("owner/name", file="model.onnx")
    with pytest.raises(PackageError, match=f"has no tokenizer.json{present}"):
        locate_tokenizer("owner/name")
