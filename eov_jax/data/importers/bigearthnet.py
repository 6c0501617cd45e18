"""BigEarthNet, versions 1 and 2: a folder of bands for each patch, with several labels."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from eov_jax.data.importers.job import Job
from eov_jax.data.importers.layout import walk
from eov_jax.data.importers.text import expecting, read_json, read_lines
from eov_jax.data.records import Record
from eov_jax.errors import EovError


class Patch(NamedTuple):
    labels: tuple[str, ...]
    optical: str  # the names of its Sentinel-2 and Sentinel-1 folders
    radar: str | None = None
    split: str | None = None


def read_bigearthnet(job: Job) -> Iterator[Record]:
    """Sentinel-2 with Sentinel-1 where PATH holds both, unless --sensor chooses one."""
    if job.sensor not in (None, "multispectral", "sar"):
        raise EovError("BigEarthNet's sensors are multispectral and sar; leave --sensor out to fuse them")
    root = job.path if job.path.is_dir() else job.path.parent
    folders, label_files = {}, []
    for file in walk(root, {".tif", ".json"}):
        folder, name = os.path.split(file)
        folders[os.path.basename(folder)] = folder
        if name.endswith("_labels_metadata.json"):
            label_files.append(file)
    table = job.path if job.path.is_file() else root / "metadata.parquet"
    patches = _from_table(table) if table.is_file() else _from_json(label_files)
    choices = tuple(sorted({label for patch in patches for label in patch.labels}))
    at_hand = {
        "sar" if name.startswith("S1") else "multispectral" for name in folders if name[:2] in ("S1", "S2")
    }
    sensors = [job.sensor] if job.sensor else sorted(at_hand)

    for patch in _of_split(job, patches):
        names = [patch.radar if sensor == "sar" else patch.optical for sensor in sensors]
        if not all(name in folders for name in names):
            job.notes.add("skipped, label without an image", f"{patch.optical}: not all of {sensors}")
            continue
        found = [
            job.media(folders[name or ""], sensor=sensor, units="decibels" if sensor == "sar" else None)
            for name, sensor in zip(names, sensors, strict=True)
        ]
        if found and all(found):
            media = tuple(filter(None, found))
            yield Record(
                id=patch.optical, media=media, labels=patch.labels, multi_label=True, label_choices=choices
            )


def _from_json(files: list[str]) -> list[Patch]:
    patches: dict[str, Patch] = {}
    for file in files:
        content, name = read_json(file), Path(file).parent.name
        with expecting('"labels": a list of names', file):
            optical = content.get("corresponding_s2_patch", name)
            if optical != name or optical not in patches:
                patches[optical] = Patch(tuple(content["labels"]), optical, name if optical != name else None)
    return sorted(patches.values(), key=lambda patch: patch.optical)


def _from_table(file: Path) -> list[Patch]:
    from pyarrow import parquet

    with expecting("the columns labels, patch_id, s1_name and split", file):
        table = parquet.read_table(file, columns=["labels", "patch_id", "s1_name", "split"])
        return [
            Patch(tuple(labels), *rest) for labels, *rest in zip(*table.to_pydict().values(), strict=True)
        ]


def _of_split(job: Job, patches: list[Patch]) -> list[Patch]:
    if not job.split:
        return patches
    if any(patch.split for patch in patches) and not Path(job.split).is_file():
        return [patch for patch in patches if (patch.split or "").startswith(job.split)]
    members = {re.split(r"[\s,;]", row)[0].strip('"') for row in read_lines(job.split_list())}
    for name in sorted(members - {patch.optical for patch in patches}):
        job.notes.add("skipped, listed in the split but not labelled", name)
    return [patch for patch in patches if patch.optical in members]
