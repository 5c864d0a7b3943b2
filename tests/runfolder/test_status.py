"""Tests of reading a run's status.json."""

from pathlib import Path

from hvdarts.runfolder.status import read_status


def test_status_is_empty_unless_the_file_holds_a_json_object():
    assert read_status(Path()) == {}
    for content in (b"", b'{"state": "fa', b'[["state", "failed"]]', b"\xff", b"[" * 100_000):
        Path("status.json").write_bytes(content)
        assert read_status(Path()) == {}
    Path("status.json").write_text('{"state": "failed"}')
    assert read_status(Path()) == {"state": "failed"}
