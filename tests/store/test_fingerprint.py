import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from zsvc.errors import ItemError
from zsvc.store import files, fingerprint
from zsvc.store.fingerprint import MediaContent, compute_digest


def identify(*sources):
    content = MediaContent([str(source) for source in sources])
    return content.fingerprint, content.compute_digest()


def test_a_directory_of_frames_is_identified_by_its_names_and_bytes(tmp_path):
    for name in ("1.png", "2.png"):
        (tmp_path / name).write_text(name)
    first_fingerprint, first_digest = identify(tmp_path)
    os.utime(tmp_path / "1.png", (0, 0))
    (tmp_path / ".DS_Store").touch()
    second_fingerprint, second_digest = identify(tmp_path)
    assert first_fingerprint != second_fingerprint and first_digest == second_digest
    (tmp_path / "1.png").rename(tmp_path / "3.png")
    assert identify(tmp_path)[1] != first_digest
    with pytest.raises(ItemError, match="not found"):
        identify(tmp_path / "1.png")


def test_a_remote_file_is_downloaded_once_or_identified_by_its_etag(bucket, monkeypatch):
    monkeypatch.setattr(fingerprint, "MAX_BUFFERED_BYTES", 5)
    files.write_bytes(f"{bucket}/small", b"small")
    files.write_bytes(f"{bucket}/large", b"too large")
    small = MediaContent([f"{bucket}/small"])
    assert small.compute_digest() == compute_digest(b"small") and small.sources == [b"small"]
    recorded = identify(f"{bucket}/large")
    assert recorded[1] is None and MediaContent([f"{bucket}/large"]).has_content(*recorded)
    files.write_bytes(f"{bucket}/large", b"TOO LARGE")
    assert not MediaContent([f"{bucket}/large"]).has_content(*recorded)


class UnknownSizeHandler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response_only(200)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        with suppress(ConnectionError):
            self.wfile.write(b"data")
            while self.path == "/endless":
                self.wfile.write(bytes(2**16))


def test_a_response_of_unknown_size_has_a_digest_unless_it_is_endless():
    with ThreadingHTTPServer(("127.0.0.1", 0), UnknownSizeHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        try:
            assert identify(f"{url}/short") == (None, compute_digest(b"data"))
            assert identify(f"{url}/endless") == (None, None)
        finally:
            server.shutdown()
