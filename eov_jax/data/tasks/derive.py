"""From a record to what is asked of it: at one visit in training, and in evaluation."""

import zlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from eov_jax.config import QuestionConfig, WindowConfig
from eov_jax.data.examples import Conversation, Example
from eov_jax.data.facts import extent_of, has_kind
from eov_jax.data.records import Record
from eov_jax.data.tasks import answers, captions, spatial
from eov_jax.data.tasks.dice import Dice, Questions, Text
from eov_jax.data.tasks.evidence import Evidence
from eov_jax.data.tasks.given import as_conversation
from eov_jax.data.tasks.names import check_tasks
from eov_jax.data.views import View, draw_window
from eov_jax.errors import EovError
from eov_jax.prompt.messages import Message
from eov_jax.slis.shapes import Window

if TYPE_CHECKING:
    from eov_jax.sensors.scene import Scene

RULES: dict[str, Callable[[Evidence, Dice], Questions]] = {
    "classify": answers.classify,
    "classify_multi": answers.classify_multi,
    "classify_region": answers.classify_region,
    "caption": captions.caption,
    "caption_detailed": captions.caption_detailed,
    "caption_region": captions.caption_region,
    "presence": answers.presence,
    "count": answers.count,
    "compare": answers.compare,
    "choose": answers.choose,
    "detect": spatial.detect,
    "detect_rotated": partial(spatial.detect, kind="rotated_box"),
    "detect_points": partial(spatial.detect, kind="point"),
    "ground": spatial.ground,
    "ground_rotated": partial(spatial.ground, kind="rotated_box"),
    "caption_grounded": captions.caption_grounded,
    "segment": spatial.segment,
    "segment_semantic": spatial.segment_semantic,
    "change_caption": captions.change_caption,
    "change_boxes": spatial.change_boxes,
    "change_mask": spatial.change_mask,
    "relation": captions.relation,
    "reason": captions.reason,
    "video_classify": answers.video_classify,
    "video_caption": partial(captions.caption, task="video_caption"),
}
EVALUATED = ("classify", "classify_multi", "count", "detect", "ground", "change_mask")
_PHRASE_TASKS = ("ground", "ground_rotated", "segment")
_WINDOW_ATTEMPTS = 8


class NothingToAsk(EovError):
    """No enabled task applies to a record."""


def derive(
    record: Record, scene: "Scene", settings: QuestionConfig, rng: np.random.Generator
) -> list[Example]:
    """The examples of one visit. They depend on the labels, the image's size and `rng` alone."""
    check_tasks(settings.tasks)

    def rate(task: str) -> float:
        return settings.tasks.get(task, settings.other_tasks)

    dice = Dice(rng, max_masks=settings.max_masks)
    rates = {task: rate(task) for task in RULES if rate(task)}
    whole = View.whole(scene.size)
    given = [one for one in _given(record, scene, dice) if rate(one.task)]
    phrased = any(map(rate, _PHRASE_TASKS)) and any(item.phrases for item in record.objects)
    if not (given or phrased):
        whole = _oriented(whole.window, scene, settings, dice)

    windows = settings.windows if _takes_windows(record, scene, settings.windows) else None
    views = [Evidence(record, scene, whole, "image" if windows else "all")]
    if windows:
        views += [_window(record, scene, settings, windows, dice) for _ in range(windows.per_visit)]

    asked: dict[View, list[Conversation]] = {whole: given}
    for evidence in views:
        conversations = asked.setdefault(evidence.view, [])
        for task, mean in rates.items():
            if number := int(mean) + dice.sometimes(mean % 1):
                conversations += islice(_ask(task, evidence, dice), number)
    examples = [Example(view, tuple(conversations)) for view, conversations in asked.items() if conversations]
    if examples:
        return examples

    # The dice asked nothing. Insist, with tasks in an order weighted by rate, and look further if need be.
    def attempts() -> Iterator[tuple[Evidence, Dice]]:
        yield from ((evidence, dice) for evidence in views)
        for _ in range(_WINDOW_ATTEMPTS):
            yield (_window(record, scene, settings, windows, dice) if windows else views[0]), dice
        yield Evidence(record, scene, whole), Dice(rng, True, settings.max_masks)

    tasks = sorted(rates, key=lambda task: rng.exponential() / rates[task])
    for evidence, thrown in attempts():
        for task in tasks:
            for conversation in _ask(task, evidence, thrown):
                return [Example(evidence.view, (conversation,))]
    raise NothingToAsk(
        f"record {record.id!r} of {record.dataset!r} has nothing to ask: no enabled task applies to it. "
        "Check `tasks`, `other_tasks` and `max_masks` under `questions`, or remove the record"
    )


def evaluation_conversations(
    record: Record, scene: "Scene", tasks: Collection[str] | None = None
) -> list[Conversation]:
    """Every question of the tasks, about the whole image, in plain wording and the same each time.

    By default: all given text, `EVALUATED`, and `segment` and `detect_rotated` where such shapes are given.
    """
    check_tasks(tasks or ())
    dice = Dice(np.random.default_rng(zlib.crc32(f"{record.dataset}/{record.id}".encode())), plain=True)
    conversations = [
        as_conversation(turns[: index + 1], scene.size)
        for turns in record.conversations
        for index, turn in enumerate(turns)
        if turn.role == "assistant"
    ]
    if record.captions:
        task = captions.caption_task(scene.modality)
        messages = _messages(captions.CAPTION_PROMPTS[task][0], record.captions[0])
        conversations.append(Conversation(task, messages, record.captions))
    if tasks is None:
        stated = {
            "detect_rotated": any(item.rotated_box for item in record.objects),
            "segment": record.label_map or any(has_kind(item, "mask") for item in record.objects),
        }
        tasks = [*EVALUATED, *(task for task in stated if stated[task])]
    else:
        conversations = [one for one in conversations if one.task in tasks]
    evidence = Evidence(record, scene, View.whole(scene.size))
    return conversations + [one for task in RULES if task in tasks for one in _ask(task, evidence, dice)]


def _ask(task: str, evidence: Evidence, dice: Dice) -> Iterator[Conversation]:
    return (Conversation(task, _messages(*pair)) for pair in RULES[task](evidence, dice))


def _messages(question: Text, answer: Text) -> tuple[Message, ...]:
    asked, answered = ((text,) if isinstance(text, str) else tuple(text) for text in (question, answer))
    return Message("user", asked), Message("assistant", answered)


def _given(record: Record, scene: "Scene", dice: Dice) -> Iterator[Conversation]:
    for turns in record.conversations:
        yield as_conversation(turns, scene.size)
    for text in record.captions:
        task = captions.caption_task(scene.modality)
        yield Conversation(task, _messages(dice.wording(*captions.CAPTION_PROMPTS[task]), text))


def _on_one_grid(scene: "Scene") -> bool:
    return bool(scene.panels) and scene.has_one_grid


def _takes_windows(record: Record, scene: "Scene", windows: WindowConfig | None) -> bool:
    local = record.objects or record.classes or record.label_map or record.change_map
    return bool(windows and local and max(scene.size) > windows.min_side and _on_one_grid(scene))


def _window(
    record: Record, scene: "Scene", settings: QuestionConfig, windows: WindowConfig, dice: Dice
) -> Evidence:
    near = record.objects and dice.sometimes(windows.near_object)
    target = extent_of(dice.pick(record.objects), scene.size) if near else None
    window = draw_window(scene.size, target, windows, dice.rng)
    return Evidence(record, scene, _oriented(window, scene, settings, dice), "local")


def _oriented(window: Window, scene: "Scene", settings: QuestionConfig, dice: Dice) -> View:
    if not (settings.flips and _on_one_grid(scene)):
        return View(window)
    # Natural pictures have an up, so they are only mirrored.
    return View(window, dice.sometimes(0.5), 0 if scene.modality == "natural" else dice.pick(range(4)))
