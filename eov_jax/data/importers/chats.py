"""Instruction sets: LLaVA and `messages` files, and the grouping that all question sets share."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from eov_jax.data.importers.geometry import fit
from eov_jax.data.importers.job import Job
from eov_jax.data.importers.markup import CONVENTIONS, phrase_in, split_boxes
from eov_jax.data.importers.text import expecting, read_json_rows
from eov_jax.data.records import Object, Record, Turn, check_turns
from eov_jax.errors import EovError
from eov_jax.sensors.media import Media, standard_date

_ROW = '"conversations": [{from, value}] or "messages": [{role, content}], with "image", "images" or "video"'
_ROLES = {"human": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"}
_TAGGED_TASKS = {"[identify]": "caption_region", "[caption]": "caption", "[grounding]": "caption_grounded"}
_MARKER = re.compile(r"\n?(?:Picture \d+: ?)?<(?:image|video|img>([^<]*)</img)>\n?")


class Chat(NamedTuple):
    """A conversation as a file gives it."""

    where: str
    files: tuple[str, ...]
    turns: list[tuple[str, str]]  # role and text
    task: str | None = None
    group: str | None = None
    dates: tuple[str, ...] = ()


def read_chats(job: Job) -> Iterator[Record]:
    return chat_records(job, (parse_chat(job, where, row) for where, row in read_json_rows(job.path)))


def parse_chat(job: Job, where: str, row: dict[str, Any]) -> Chat:
    with expecting(_ROW, where):
        given = [row[key] for key in ("image", "images", "video", "videos") if row.get(key)]
        files = [file for value in given for file in _listed(value)]
        turns: list[tuple[str, str]] = []
        markers, stands_for_all = 0, False
        for turn in row.get("messages") or row["conversations"]:
            role, content = (
                (turn["role"], turn["content"]) if "role" in turn else (turn["from"], turn["value"])
            )
            text = content if isinstance(content, str) else _typed_text(content, files)
            inline = _MARKER.findall(text)
            files += filter(None, inline)
            markers, stands_for_all = markers + len(inline), stands_for_all or "<video>" in text
            if inline and any(earlier != "system" for earlier, _ in turns):
                job.notes.add("picture of a later turn, moved to the start", where)
            turns.append(plain_turn(role, text))
        if markers and markers != len(files) and not (stands_for_all and files):
            raise ValueError(f"the text marks {markers} pictures, but {len(files)} are given")
        if any(file.startswith(("data:", "http:", "https:")) for file in files):
            raise ValueError("a picture is given by its address; save it to a file")
        files = [file.removeprefix("file://") for file in files]
        dates = list(map(standard_date, _listed(row.get("timestamp") or []))) if len(files) > 1 else []
        if dates:
            dates, files = map(list, zip(*sorted(zip(dates, files, strict=True)), strict=True))
        return Chat(where, tuple(files), turns, dates=tuple(dates))


def plain_turn(role: str, text: str) -> tuple[str, str]:
    """The role by its usual name, and the text without its picture markers."""
    role = role.strip().lower()
    return _ROLES.get(role, role), _MARKER.sub(" ", text).strip()


def chat_records(job: Job, chats: Iterable[Chat]) -> Iterator[Record]:
    """One record for each scene, with all of its conversations, so that training pays for it once."""
    scenes = defaultdict(list)
    for chat in chats:
        scenes[chat.files, chat.dates].append(chat)
    names = [name for files, _ in scenes for name in files]
    images = job.find_images(names) if names else None
    for (files, dates), members in scenes.items():
        found = [
            job.image(images, name, members[0].where, date=date)
            for name, date in zip(files, dates or [None] * len(files), strict=True)
            if images
        ]
        if all(found):
            yield from scene_records(job, tuple(filter(None, found)), members)


def scene_records(job: Job, media: tuple[Media, ...], chats: list[Chat]) -> Iterator[Record]:
    if job.boxes not in (None, *CONVENTIONS):
        raise EovError(f"--boxes must be one of {', '.join(CONVENTIONS)}")
    conversations = tuple(filter(None, (_turns(job, chat, media) for chat in chats)))
    if conversations and media:
        yield Record(id="+".join(chats[0].files), media=media, conversations=conversations)
    elif conversations:  # with no picture they share nothing
        yield from (Record(media=(), conversations=(turns,)) for turns in conversations)


def _turns(job: Job, chat: Chat, media: tuple[Media, ...]) -> tuple[Turn, ...] | None:
    size, turns, question = media[0].size if media else None, [], ""
    with expecting("user and assistant turns of text, with any boxes well formed", chat.where):
        for role, text in chat.turns:
            if role == "assistant" and not text:
                job.notes.add("skipped, conversation with an empty answer", chat.where)
                return None
            given = split_boxes(text, job.boxes, size, phrase_in(question) if role == "assistant" else "")
            parts = [
                fit(p, size, chat.where, job.notes) if size and isinstance(p, Object) else p for p in given
            ]
            if None in parts:
                job.notes.add("skipped, conversation with such a shape", chat.where)
                return None
            fields: dict[str, Any] = {"role": role, "content": parts}
            if not any(isinstance(part, Object) for part in parts):
                fields["content"] = "".join(map(str, parts))
            if role == "assistant":
                fields |= {"task": chat.task or _task(question, given), "group": chat.group}
            turns.append(Turn(**fields))
            question = text
        return check_turns(tuple(turns))


def _task(question: str, answer: list[str | Object]) -> str | None:
    """How an answer is scored: by the question's tag, or else by what the answer holds."""
    if tag := next((tag for tag in _TAGGED_TASKS if question.startswith(tag)), None):
        return _TAGGED_TASKS[tag]
    objects = [part for part in answer if isinstance(part, Object)]
    if not objects:
        return None
    if any(isinstance(part, str) and part.strip(" .,\n") for part in answer):
        return "caption_grounded"
    return ("ground" if len(objects) == 1 else "detect") + ("_rotated" if objects[0].rotated_box else "")


def _typed_text(parts: list[dict[str, Any]], files: list[str]) -> str:
    """The text of typed parts, with a marker for each picture; their files are added to `files`."""
    text = ""
    for part in parts:
        kind = part["type"]
        if kind == "text":
            text += part["text"]
        else:
            value = part.get(kind) or []
            files += _listed(value["url"] if isinstance(value, dict) else value)
            text += "<video>" if kind == "video" else "<image>"
    return text


def _listed(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else list(value)
