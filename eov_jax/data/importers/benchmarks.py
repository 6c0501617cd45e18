"""Question and caption sets with a layout of their own."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eov_jax.config import Sensor
from eov_jax.data.importers.chats import Chat, chat_records, parse_chat, scene_records
from eov_jax.data.importers.job import Job
from eov_jax.data.importers.layout import Images, set_root
from eov_jax.data.importers.text import expecting, read_json, read_json_rows, read_text
from eov_jax.data.records import Record
from eov_jax.errors import EovError

_EARTHMIND_FOLDERS: dict[Sensor, str] = {"optical": "rgb/img", "sar": "sar/img"}


def _question(
    where: str, file: str, question: str, answer: object, task: str | None, group: str | None
) -> Chat:
    if not question.strip():
        raise ValueError("the question is empty")
    turns = [("user", question.strip()), ("assistant", "" if answer is None else str(answer).strip())]
    return Chat(where, (file.strip(),), turns, task, group or None)


def read_rsvqa(job: Job) -> Iterator[Record]:
    """PATH is a split's questions file, or its folder with --split."""
    pattern = f"*split_{job.split or '*'}_questions.json"
    files = sorted(job.path.glob(pattern)) if job.path.is_dir() else [job.path]
    if len(files) != 1:
        raise EovError(
            f"{job.path} holds {len(files)} files named {pattern}; give one, or choose with --split"
        )
    prefix = re.sub(r"(questions|answers|images)\.json$", "", str(files[0]))

    def active(kind: str) -> dict[int, dict[str, Any]]:
        with expecting(f'"{kind}": a list of entries with an "id"', f"{prefix}{kind}.json"):
            entries = read_json(f"{prefix}{kind}.json")[kind]
            return {entry["id"]: entry for entry in entries if entry.get("active", True)}

    answers, chats = active("answers"), []
    for number, entry in active("questions").items():
        where = f"{prefix}questions.json: question {number}"
        with expecting('"img_id", "type", "question" and "answers_ids"', where):
            if answer := answers.get(entry["answers_ids"][0]):
                file = f"{entry['img_id']}.tif"
                chats.append(_question(where, file, entry["question"], answer["answer"], None, entry["type"]))
            else:
                job.notes.add("skipped, question without an answer", where)
    return chat_records(job, chats)


def read_vrsbench(job: Job) -> Iterator[Record]:
    """The training file, or one of the caption, referring and VQA evaluation files."""
    job.boxes = job.boxes or "vrsbench"

    def chat(where: str, row: dict[str, Any]) -> Chat:
        with expecting('"image_id", "question", "ground_truth" and "type"', where):
            if "conversations" in row:
                return parse_chat(job, where, row)
            question, truth, kind = row["question"], row["ground_truth"], row.get("type")
            if str(truth).startswith("{<"):
                group = "unique" if row.get("unique", row.get("is_unique")) else "non-unique"
                return _question(where, row["image_id"], f"[refer] <p>{question}</p>", truth, "ground", group)
            task = "caption" if kind == "caption" else None
            return _question(where, row["image_id"], question, truth, task, None if task else kind)

    return chat_records(job, (chat(where, row) for where, row in read_json_rows(job.path)))


def read_sarlang(job: Job) -> Iterator[Record]:
    """A JSON file of `messages`, or a CSV file of questions, which alone has their types."""
    job.described = [job.described[0] | {"sensor": job.sensor or "sar"}]
    job.boxes = job.boxes or "text"
    if job.path.suffix.lower() != ".json":
        return chat_records(job, _table_questions(job.path))
    task = "caption" if "caption" in job.path.name.lower() else None
    rows = read_json_rows(job.path)
    return chat_records(job, (parse_chat(job, where, row)._replace(task=task) for where, row in rows))


def _table_questions(file: Path) -> Iterator[Chat]:
    form, text = "the columns Image Name, Question, Answer and Application", read_text(file)
    header = re.search(r"""(?im)^(?=.*answer).*?(?:question[" ]*([,;\t|])|([,;\t|])[" ]*question)""", text)
    if not header:
        raise EovError(f"{file}: found no header row; expected {form}")
    above = text.count("\n", 0, header.start())
    rows = csv.reader(io.StringIO(text[header.start() :]), delimiter=header[1] or header[2], strict=True)
    try:
        columns = [re.sub(r"[\W_]", "", name).lower() for name in next(rows)]
        for row in rows:
            where = f"{file}:{above + rows.line_num}"
            if any(map(str.strip, row)):
                with expecting(form, where):
                    if any(row[len(columns) :]):
                        raise ValueError(f"the row has {len(row)} cells under {len(columns)} headings")
                    cells = dict(zip(columns, row, strict=False))
                    group = cells.get("application", "").strip()
                    chat = _question(
                        where, cells["imagename"], cells["question"], cells["answer"], None, group
                    )
                yield chat
    except csv.Error as error:
        raise EovError(f"{file}:{above + rows.line_num}: {error}; expected {form}") from None


def read_earthmind(job: Job) -> Iterator[Record]:
    """One task's file. Scenes have their optical and SAR pictures, unless --sensor chooses one."""
    if job.sensor not in (None, *_EARTHMIND_FOLDERS):
        raise EovError("EarthMind-Bench's sensors are optical and sar; leave --sensor out to fuse them")
    near = (*job.images, set_root(job.path), set_root(job.path).parent)
    root = next((folder for folder in near if any(folder.glob("*/img"))), near[0])
    folders = {
        sensor: Images(root / name)
        for sensor, name in _EARTHMIND_FOLDERS.items()
        if job.sensor in (None, sensor)
    }
    scenes = defaultdict(list)
    for where, row in read_json_rows(job.path):
        with expecting('"file_name", "question", "answer", "task_type" and any "candidate" list', where):
            name, options = os.path.splitext(row["file_name"])[0], row.get("candidate") or []
            task = "choose" if options else "caption" if "caption" in job.path.name.lower() else None
            question = "\n".join([row["question"], *options])
            scenes[name].append(_question(where, name, question, row["answer"], task, row.get("task_type")))
    for name, chats in scenes.items():
        found = [job.image(images, name, chats[0].where, sensor=sensor) for sensor, images in folders.items()]
        if all(found):
            yield from scene_records(job, tuple(filter(None, found)), chats)


def read_captions(job: Job) -> Iterator[Record]:
    """RSICD, UCM-Captions and Sydney-Captions; and LEVIR-CC, whose pairs lie in the folders A and B."""
    form = '"images": [{filename, split, sentences: [{raw}]}]'
    with expecting(form, job.path):
        entries = read_json(job.path)["images"]
        splits = sorted({entry.get("split", "") for entry in entries})
        if job.split not in splits and (job.split or len(splits) > 1):
            raise EovError(f"{job.path} holds the splits {', '.join(splits)}; choose one with --split")
        chosen = [entry for entry in entries if not job.split or entry["split"] == job.split]
        if any("changeflag" in entry for entry in chosen):
            root = job.images[0] if job.images else job.path.parent / "images"
            folders = [Images(root / (job.split or splits[0]) / date) for date in "AB"]
        else:
            folders = [job.find_images([entry["filename"] for entry in chosen])]
    for entry in chosen:
        with expecting(form, f"{job.path}: {entry.get('filename')}"):
            name, captions = (
                entry["filename"],
                tuple(sentence["raw"].strip() for sentence in entry["sentences"]),
            )
            found = [job.image(images, name, job.path) for images in folders]
            record = all(found) and Record(id=name, media=tuple(filter(None, found)), captions=captions)
        if record:
            yield record
