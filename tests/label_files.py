"""Small made-up data sets on disk."""

import json
import zlib

import numpy as np
from PIL import Image
from typer.testing import CliRunner

from eov_jax.cli.data import app
from eov_jax.data.sources import open_source


def picture(path, size=(200, 100)):
    """Noise that depends on the file's stem alone."""
    path.parent.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(zlib.crc32(path.stem.encode()))
    Image.fromarray(rng.integers(0, 256, (size[1], size[0], 3), np.uint8)).save(path)
    return path


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode())
    return path


def write_lines(path, rows):
    return write(path, "".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))


def eov_data(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def imported(folder, format_name, path, *options):
    """The records that `eov data import` writes into `folder`."""
    result = eov_data("import", format_name, path, "--out", folder / "out.jsonl", *options)
    assert result.exit_code == 0, result.output
    return list(open_source(folder / "out.jsonl"))
