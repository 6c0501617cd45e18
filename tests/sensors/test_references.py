"""A file never makes the reader open another file or address that it names."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import rasterio

from eov_jax.errors import EovError
from eov_jax.sensors.media import Media
from tests.rasters import pixels_of, write_raster
from tests.sensors.test_video import write_video

RAMP = np.arange(64, dtype=np.uint16).reshape(8, 8)


@pytest.fixture(scope="module")
def server():
    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            listener.requests.append(self.requestline)

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.requests, listener.url = [], f"http://127.0.0.1:{listener.server_port}/a.tif"
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        yield listener
        listener.shutdown()


def virtual_raster(source):
    pixels = f"<SimpleSource><SourceFilename>{source}</SourceFilename></SimpleSource>"
    band = f'<VRTRasterBand dataType="UInt16">{pixels}</VRTRasterBand>'
    return f'<VRTDataset rasterXSize="8" rasterYSize="8">{band}</VRTDataset>'.encode()


def test_virtual_rasters_are_refused(tmp_path, server):
    for source in (f"/vsicurl/{server.url}", write_raster(tmp_path / "private.tif", RAMP)):
        (path := tmp_path / "a.tif").write_bytes(virtual_raster(source))
        for given in (path, path.read_bytes()):
            with pytest.raises(EovError, match="is not a picture"):
                pixels_of(given)
    with rasterio.open(path) as file:  # GDAL by itself does follow the name
        assert np.array_equal(file.read(1), RAMP)
    assert not server.requests


def test_addresses_are_refused(server):
    for path in (server.url, f"/vsicurl/{server.url}"):
        with pytest.raises(EovError, match="address"):
            pixels_of(path)
    assert not server.requests


def test_overviews_and_masks_cannot_point_elsewhere(tmp_path, server):
    with rasterio.open(write_raster(tmp_path / "a.tif", RAMP), "r+") as file:
        file.update_tags(ns="OVERVIEWS", OVERVIEW_FILE=server.url)
    with pytest.raises(EovError, match="overviews from another file"):
        pixels_of((tmp_path / "a.tif").read_bytes())
    plain, pointer = write_raster(tmp_path / "b.tif", RAMP), virtual_raster(server.url)
    (tmp_path / "b.tif.msk").write_bytes(pointer)
    for given in (plain, Media(path="b.tif", content={"b.tif": plain.read_bytes(), "b.tif.ovr": pointer})):
        with pytest.raises(EovError, match=r"b\.tif\.(msk|ovr) is not a TIFF"):
            pixels_of(given)
    assert not server.requests


def test_playlists_are_refused(tmp_path, server):
    for source in (server.url, write_video(tmp_path / "private.ts", range(9), "mpeg2video")):
        for text in (
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{source}\n#EXT-X-ENDLIST\n",
            "ffconcat version 1.0\nfile private.ts\n",
        ):
            (path := tmp_path / "a.mp4").write_text(text)
            for given in (path, Media(path="a.mp4", content=text.encode())):
                with pytest.raises(EovError, match="not a readable video"):
                    pixels_of(given)
    assert not server.requests
