import base64
import os
from urllib.parse import quote_from_bytes

import pytest

from accel.errors import RequestError
from accel.media import sources
from accel.media.sources import media_folder, read_media

DATA = bytes(range(256))


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path.resolve() / "media"
    (folder / "inner").mkdir(parents=True)
    (folder / "inner" / "a #1 é.png").write_bytes(DATA)
    (folder / "empty.png").touch()
    (folder / "near.png").symlink_to(folder / "inner" / "a #1 é.png")
    os.mkfifo(folder / "pipe")
    (tmp_path / "media-other").mkdir()
    (tmp_path / "media-other" / "b.png").write_bytes(DATA)
    (folder / "far.png").symlink_to(tmp_path / "media-other" / "b.png")
    (folder / "far").symlink_to(tmp_path / "media-other")
    return folder


@pytest.mark.parametrize(
    "url",
    [
        "data:image/png;base64," + base64.b64encode(DATA).decode(),
        "DATA:;BASE64," + base64.encodebytes(DATA).decode(),
        "data:audio/wav;codecs=1;base64," + base64.urlsafe_b64encode(DATA).decode().rstrip("="),
        "data:image/png;base64," + quote_from_bytes(base64.b64encode(DATA)),
        "data:image/png," + quote_from_bytes(DATA),
    ],
    ids=["plain", "wrapped", "url-safe", "quoted", "not base64"],
)
def test_a_data_url_gives_its_bytes(url):
    assert read_media(url, None, "image") == DATA


def test_a_file_under_the_folder_gives_its_real_path(folder):
    path = folder / "inner" / "a #1 é.png"
    names = [path, str(path), path.as_uri(), f"file://localhost{path}", "inner/../inner/a #1 é.png", "near.png"]
    assert [read_media(name, folder, "image") for name in names] == [path] * len(names)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("../media-other/b.png", "leads outside the media folder"),
        ("../media-other/missing.png", "leads outside the media folder"),
        ("{folder}-other/b.png", "leads outside the media folder"),
        ("file://{folder}/%2e%2e/media-other/b.png", "leads outside the media folder"),
        ("far.png", "leads outside the media folder"),
        ("far/b.png", "leads outside the media folder"),
        ("file://inner/a.png", "names the host 'inner'"),
        ("https://example.invalid/a.png", "fetches no URL"),
        ("missing.png", "No such file"),
        ("inner", "not a regular file"),
        ("pipe", "not a regular file"),
        ("empty.png", "is empty"),
        ("a\0b", "not a valid path"),
        ("x" * 5000, "too long"),
        ("", "expected a data URL or the path"),
        ("data:image/png;base64", "has the form"),
        ("data:image/png;base64,", "is empty"),
        ("data:image/png;base64,ab*d", "cannot be decoded"),
        ("data:image/png;base64,\ud800", "cannot be decoded"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_other_sources_are_refused(folder, source, message):
    with pytest.raises(RequestError, match=f"^image 2: .*{message}"):
        read_media(source.format(folder=folder), folder, "image 2")


def test_files_need_a_folder(folder):
    with pytest.raises(RequestError, match="allowed_local_media_path"):
        read_media(str(folder / "near.png"), media_folder(""), "image")
    with pytest.raises(RequestError, match="is not a folder"):
        media_folder(folder / "near.png")
    assert media_folder(f"{folder}/inner/..") == folder


def test_sizes_are_bounded(folder, monkeypatch):
    monkeypatch.setattr(sources, "MAX_DATA_BYTES", 255)
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 255)
    for source in ("near.png", "data:;base64," + base64.b64encode(DATA).decode()):
        with pytest.raises(RequestError, match="the limit of"):
            read_media(source, folder, "image")
