"""Loading by name, from a hub that runs in this process."""

import functools
import hashlib
import http.server
import json
import threading
import time
import types
import warnings

import huggingface_hub
import pytest

import keras_collators as kc
from tests.tokenizers import small

FILES = {
    "vocab.txt": "\n".join(small.PIECES),
    "tokenizer_config.json": json.dumps({"do_lower_case": False}),
}


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves the server's `files`: their text, or else an HTTP status and an error code."""

    def do_HEAD(self):
        name, hub = self.path.split("/resolve/")[1].partition("/")[2], self.server
        content = hub.files.get(name, (404, "EntryNotFound"))
        if hub.refusal and self.headers.get("Authorization") != "Bearer made-up":
            content = hub.refusal
        body = content.encode() if isinstance(content, str) else b""
        self.send_response(200 if body else content[0])
        if not body:
            self.send_header("X-Error-Code", content[1])
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.refusal = dict(FILES), None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        download = functools.partial(huggingface_hub.hf_hub_download, endpoint=endpoint)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        monkeypatch.setattr(time, "sleep", lambda seconds: None)  # between the client's retries
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()

        def load(token=False, **options):
            return kc.Tokenizer.from_pretrained("a/b", cache_dir=tmp_path, token=token, **options)

        yield types.SimpleNamespace(server=server, load=load)
        server.shutdown()


def is_cased(tokenizer):
    return tokenizer(["The the"])["input_ids"].to_list() == [[2, 1, 8, 3]]


def test_the_cache_serves_when_the_network_is_down(hub):
    with pytest.raises(FileNotFoundError, match="not in the cache, and local_files_only=True"):
        hub.load(local_files_only=True)
    expected = hub.load().get_config()["definition"]
    hub.server.shutdown()
    hub.server.server_close()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert hub.load(local_files_only=True).get_config()["definition"] == expected
        assert is_cased(hub.load())
    with pytest.raises(FileNotFoundError, match="not in the cache, and the hub failed"):
        hub.load(revision="other")


def test_a_failing_hub_does_not_pass_for_a_missing_file(hub):
    hub.server.files["tokenizer_config.json"] = (501, "")
    with pytest.raises(OSError, match="501"):
        hub.load()
    hub.server.files = FILES | {"chat_template.jinja": (501, "")}
    with pytest.warns(UserWarning, match=r"without \['chat_template.jinja'\]"):
        assert is_cased(hub.load())


@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        ((401, "RepoNotFound"), "private or gated, pass `token`"),
        ((403, "GatedRepo"), "is gated. Accept its terms"),
    ],
)
def test_a_repository_that_needs_a_token(hub, refusal, message):
    hub.server.refusal = refusal
    with pytest.raises(OSError, match=message):
        hub.load()
    assert is_cased(hub.load(token="made-up"))
    assert is_cased(hub.load())


def test_a_subfolder(hub):
    hub.server.files = {f"text/{name}": content for name, content in FILES.items()}
    assert is_cased(hub.load(subfolder="text"))
    with pytest.raises(FileNotFoundError, match="in the subfolder 'other'"):
        hub.load(subfolder="other")
