"""Every derived answer, recomputed from pictures of the facts.

Each object is painted by itself with NumPy slices, and Pillow cuts, mirrors and turns the paintings. The
judges read the question's words and measure the paintings, so they share no geometry with the product.
"""

import math
import re
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import shapely
from PIL import Image
from pycocotools import mask as coco

from eov_jax.config import QuestionConfig, WindowConfig
from eov_jax.data.records import LabelMap, Object, Record
from eov_jax.data.tasks.derive import derive, evaluation_conversations
from eov_jax.data.tasks.names import TASKS
from eov_jax.data.views import View
from eov_jax.sensors.media import Media
from eov_jax.sensors.scene import open_scene

WIDTH, HEIGHT = 90, 70
ENGLISH = {  # singular and plural; "OtherVehicle" is never labelled exhaustively
    "ship": ("ship", "ships"),
    "storage_tank": ("storage tank", "storage tanks"),
    "air-ferry": ("air ferry", "air ferries"),
    "Bus": ("bus", "buses"),
    "OtherVehicle": ("other vehicle", "other vehicles"),
}
LABEL_OF = {form: label for label, forms in ENGLISH.items() for form in forms}
NOUN = "(" + "|".join(sorted(LABEL_OF, key=len, reverse=True)) + r")\b"
PHRASE = rf"the (?:(\w+most|largest|smallest) )?{NOUN}"
SCENES = ("coast", "desert", "town", "tundra", "village")
COVERS = {1: "water", 2: "sand", 3: "sand", 4: "grass", 5: "snow"}
CHANGES = {1: "flood", 2: "fire"}
PLACES = [
    ["top left", "top", "top right"],
    ["left", "centre", "right"],
    ["bottom left", "bottom", "bottom right"],
]


def random_object(rng, label, masked):
    """An L-shaped object, and its painting. One with only a box is the whole rectangle."""
    width, height = rng.integers(4, 26, 2)
    x1, y1 = int(rng.integers(WIDTH - width + 1)), int(rng.integers(HEIGHT - height + 1))
    x2, y2, x, y = int(x1 + width), int(y1 + height), int(x1 + width // 2), int(y1 + height // 2)
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8)
    pixels[y1:y2, x1:x2] = 1
    if not masked:
        return Object(label=label, box=(x1, y1, x2, y2), crowd=rng.random() < 0.05), pixels
    pixels[y:y2, x:x2] = 0
    forms = [
        {"polygons": [(x1, y1, x2, y1, x2, y, x, y, x, y2, x1, y2)]},
        {"polygons": [(x1, y1, x2, y1, x2, y2, x1, y2)], "holes": [(x, y, x2, y, x2, y2, x, y2)]},
        {
            "polygons": [(x1, y1, x2, y1, x2, y, x1, y), (x1, y1, x, y1, x, y2, x1, y2)],
            "box": (x1, y1, x2, y2),
        },
        {"rle": coco.encode(np.asfortranarray(pixels))},
    ]
    return Object(label=label, **forms[rng.integers(4)]), pixels


def random_map(rng, values):
    pixels = np.zeros((HEIGHT, WIDTH), np.uint8)
    for _ in range(rng.integers(5)):
        x, y, width, height = rng.integers(1, 60, 4)
        pixels[y : y + height, x : x + width] = rng.choice(values)
    return pixels


def random_record(rng):
    labels = rng.choice(list(ENGLISH), rng.integers(8), p=[0.4, 0.25, 0.15, 0.1, 0.1])
    masked = rng.random() < 0.7
    made = [random_object(rng, str(label), masked) for label in labels]
    still = Media(content=np.zeros((HEIGHT, WIDTH, 3), np.uint8))
    video = Media(content=np.zeros((2, HEIGHT, WIDTH, 3), np.uint8), fps=2)
    media = [(still,), (still, still), (video,)][rng.integers(3)]
    maps, fields = {}, {}
    if rng.random() < 0.5:
        maps["cover"] = random_map(rng, [1, 1, 2, 3, 4, 4, 9])
        fields["label_map"] = LabelMap(media=Media(content=maps["cover"]), classes=COVERS, ignore=(9,))
    if len(media) == 2:
        maps["change"] = random_map(rng, [1, 2])
        fields["change_map"] = LabelMap(media=Media(content=maps["change"]), classes=CHANGES)
    record = Record(
        media=media,
        labels=tuple(map(str, rng.choice(SCENES, rng.integers(3), replace=False))),
        label_choices=SCENES,
        objects=tuple(item for item, _ in made),
        classes=tuple(ENGLISH)[: rng.choice([1, 4, 4])],
        **fields,
    )
    return record, [pixels for _, pixels in made], maps


def through(view, pixels):
    image = Image.fromarray(pixels).crop(view.window)
    image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if view.flip else image
    return np.asarray(image.rotate(90 * view.turns, expand=True))


def box_of(pixels):
    return Image.fromarray(pixels.astype(np.uint8)).getbbox()


def middle(pixels):
    x1, y1, x2, y2 = box_of(pixels)
    return (x1 + x2) / 2, (y1 + y2) / 2


def box_area(pixels):
    return shapely.box(*box_of(pixels)).area


class Truth:
    def __init__(self, record, paintings, maps, view, windowed=False):
        self.record, self.whole = record, view.window == (0, 0, WIDTH, HEIGHT)
        self.labels_only = windowed and self.whole  # objects are then left to the windows
        self.height, self.width = through(view, np.zeros((HEIGHT, WIDTH), np.uint8)).shape
        self.maps = {name: through(view, pixels) for name, pixels in maps.items()}
        self.things, self.unclear, self.crowded = {label: [] for label in ENGLISH}, set(), set()
        for item, painting in zip(record.objects, paintings, strict=True):
            pixels = through(view, painting) > 0
            if pixels.any() and item.crowd:
                self.crowded.add(item.label)
            elif pixels.sum() >= 0.3 * min(painting.sum(), pixels.size):
                self.things[item.label].append(pixels)
            elif pixels.any():
                self.unclear.add(item.label)

    def all_of(self, noun, slivers_allowed=False):
        """Every object of a class, which may be spoken of as a whole only if nothing of it is unknown."""
        label = LABEL_OF[noun]
        assert label in self.record.classes and label not in self.crowded
        assert label not in self.unclear or (slivers_allowed and self.things[label])
        return self.things[label]

    def the(self, adjective, noun):
        """The one object that a phrase means."""
        measure = {
            "": lambda _: 0,
            "leftmost": lambda pixels: -box_of(pixels)[0],
            "topmost": lambda pixels: -box_of(pixels)[1],
            "rightmost": lambda pixels: box_of(pixels)[2],
            "bottommost": lambda pixels: box_of(pixels)[3],
            "largest": box_area,
            "smallest": lambda pixels: -box_area(pixels),
        }[adjective or ""]
        group = self.all_of(noun)
        (match,) = [pixels for pixels in group if measure(pixels) == max(map(measure, group))]
        return match

    def covered(self, which="cover"):
        names = COVERS if which == "cover" else CHANGES
        masks = {
            name: np.isin(self.maps[which], [v for v in names if names[v] == name]) for name in names.values()
        }
        return {name: pixels for name, pixels in masks.items() if pixels.any()}

    def complete(self):
        return not (self.maps["cover"] == 9).any()

    def place(self, pixels):
        x, y = middle(pixels)
        return PLACES[int(3 * y // self.height)][int(3 * x // self.width)]

    def in_region(self, region):
        assert region.label == ""  # or the question would give its answer away
        ((label, pixels),) = [
            (label, pixels)
            for label, group in self.things.items()
            for pixels in group
            if box_of(pixels) == region.coordinates
        ]
        return label, pixels


def fits(shape, pixels):
    if shape.kind == "mask":
        return np.array_equal(shape.mask, pixels)
    if shape.kind == "box":
        return shape.coordinates == box_of(pixels)
    if shape.kind == "point":
        return pixels[int(shape.coordinates[1]), int(shape.coordinates[0])]
    # A rotated box holds every pixel, and is no larger than the upright box, which is one candidate.
    outline = shapely.Polygon(shape.corners)
    y, x = np.nonzero(pixels)
    return shapely.contains_xy(outline, x + 0.5, y + 0.5).all() and outline.area <= box_area(pixels) + 1e-6


def same(answer, expected, kind):
    """`expected` pairs labels with paintings. The shapes must be those, in reading order."""
    if not expected:
        assert answer == ("None.",)
        return
    assert [shape.kind for shape in answer] == [kind] * len(expected)
    order = [(shape.label, shape.corners[:, 1].min()) for shape in answer]
    assert order == sorted(order)
    matches = np.array([[s.label == label and fits(s, pixels) for label, pixels in expected] for s in answer])
    assert matches.any(0).all() and matches.any(1).all()


def number(word):
    return 1 if word in ("a", "an") else int(word)


def share(text, pixels):
    bound, value = re.search(r"(about|under|over) (\d+)%", text).groups()
    actual = 100 * pixels.mean()
    assert {"about": abs(actual - int(value)) <= 0.5 + 1e-9, "under": actual < 1, "over": actual > 99}[bound]


def judge_shapes(kind):
    def judge(truth, question, answer):
        if "objects" in question:
            assert not truth.crowded and not truth.unclear
            same(answer, [(label, one) for label, group in truth.things.items() for one in group], kind)
        elif found := re.search(rf"(?:all|each of the) {NOUN}", question):
            same(answer, [(LABEL_OF[found[1]], one) for one in truth.all_of(found[1], True)], kind)
        elif found := re.search(PHRASE, question):
            label, group = LABEL_OF[found[2]], truth.all_of(found[2])
            if answer[0] == "Several: ":
                assert len(group) > 1 and not found[1]
                same(answer[1:], [(label, one) for one in group], kind)
            else:
                same(answer, [(label, truth.the(*found.groups()))] if group else [], kind)
        else:
            name = question.rstrip(".").split()[-1]
            assert name in truth.covered() or (name in COVERS.values() and truth.complete())
            same(answer, [pair for pair in truth.covered().items() if pair[0] == name], "mask")

    return judge


def judge_classify(truth, question, answer):
    assert truth.whole and answer == truth.record.labels


def judge_classify_multi(truth, question, answer):
    assert truth.whole if truth.record.labels else truth.complete()
    assert answer[0].split("; ") == sorted(truth.record.labels or truth.covered())


def judge_caption(truth, question, answer):
    first, *rest = answer[0].lower().split(". ")
    said = {
        LABEL_OF[noun]: (bool(least), number(n))
        for least, n, noun in re.findall(rf"(at least )?(\w+) {NOUN}", first)
    }
    if said or not truth.labels_only:
        assert {label: n for label, (_, n) in said.items()} == {
            k: len(v) for k, v in truth.things.items() if v
        }
    for label, (at_least, count) in said.items():
        if count > 1 and not at_least:
            truth.all_of(ENGLISH[label][0])
    for name in re.findall("|".join(SCENES), first):
        assert truth.whole and name in truth.record.labels
    for name in re.findall("|".join(COVERS.values()), first):
        assert name in truth.covered()
    for text in rest:
        if found := re.match(rf"the {NOUN} (?:is|are) at the ([a-z ]+)", text):
            assert {truth.place(one) for one in truth.all_of(found[1])} == {found[2]}
        elif found := re.match(rf"of the {NOUN}", text):
            spread = re.findall(r"(\d+) at the (\w+(?: left| right)?)", text)
            assert {place: int(n) for n, place in spread} == Counter(map(truth.place, truth.all_of(found[1])))
        else:
            assert truth.complete()
            share(text, truth.covered()[text.split()[0]])


def judge_region_caption(truth, region, answer):
    label, pixels = truth.in_region(region)
    assert re.fullmatch(f"An? {ENGLISH[label][0]} at the {truth.place(pixels)}.", answer[0])


def judge_region_class(truth, region, answer):
    assert answer == (truth.in_region(region)[0],)


def judge_grounded_caption(truth, question, answer):
    starts = [at for at, part in enumerate(answer) if isinstance(part, str)]
    for start, stop in pairwise(starts):
        count, noun = re.search(rf"(\w+) {NOUN} $", answer[start]).groups()
        assert number(count) == len(truth.all_of(noun))
        same(answer[start + 1 : stop], [(LABEL_OF[noun], one) for one in truth.all_of(noun)], "box")


def judge_presence(truth, question, answer):
    says_yes = {"Yes.": True, "No.": False}[answer[0]]
    if found := re.search(rf"{NOUN} in the (\w+) half", question):
        x, y = np.meshgrid(np.arange(truth.width) + 0.5, np.arange(truth.height) + 0.5)
        half = {"left": x < truth.width / 2, "top": y < truth.height / 2}
        half |= {"right": ~half["left"], "bottom": ~half["top"]}
        inside = [half[found[2]][one].mean() for one in truth.all_of(found[1])]
        assert max(inside, default=0) == says_yes
    elif found := re.search(NOUN, question):
        assert truth.things[LABEL_OF[found[1]]] if says_yes else not truth.all_of(found[1])
    elif (name := question.rstrip("?").split()[-1]) in SCENES:
        assert truth.whole and len(truth.record.labels) > 1 and (name in truth.record.labels) == says_yes
    else:
        assert (name in truth.covered()) == says_yes and (says_yes or truth.complete())


def judge_count(truth, question, answer):
    assert answer == (str(len(truth.all_of(re.search(NOUN, question)[1]))),)


def judge_compare(truth, question, answer):
    if "covers" in question:
        assert truth.complete()
        amounts = {name: truth.covered()[name].sum() for name in re.findall(r"the (\w+)", question)}
    elif "larger" in question:
        amounts = {noun: box_area(truth.the("", noun)) for noun in re.findall(NOUN, question)}
    else:
        amounts = {noun: len(truth.all_of(noun)) for noun in re.findall(NOUN, question)}
    assert len(amounts) == 2
    if len(set(amounts.values())) == 1:
        assert answer == ("Equally many.",)
    else:
        assert answer[0].split(" ", 1)[1] == f"{max(amounts, key=amounts.get)}."


def judge_choose(truth, question, answer):
    options = dict(re.findall(r"^([A-D])\. (.+)$", question, re.MULTILINE))
    assert len(set(options.values())) == len(options) > 1
    if found := re.search(NOUN, question):
        right = [str(len(truth.all_of(found[1])))]
    else:
        right = truth.record.labels if truth.whole else ()
    assert [letter for letter, option in options.items() if option in right] == list(answer)


def components(pixels):
    """Connected parts, by growing each pixel's square a little and merging the polygons."""
    y, x = np.nonzero(pixels & ~(np.roll(pixels, 1, 1) & (np.arange(pixels.shape[1]) > 0)))
    ends = [x0 + np.argmin(np.append(pixels[y0, x0:], False)) for y0, x0 in zip(y, x, strict=True)]
    merged = shapely.union_all(shapely.box(x - 0.25, y - 0.25, np.add(ends, 0.25), y + 1.25))
    for part in shapely.get_parts(merged):
        x1, y1, x2, y2 = map(round, part.bounds)
        painting = np.zeros_like(pixels)
        painting[y1:y2, x1:x2] = True
        yield painting


def judge_change_boxes(truth, question, answer):
    changed = truth.covered("change").items()
    same(answer, [(name, part) for name, pixels in changed for part in components(pixels)], "box")


def judge_change_caption(truth, question, answer):
    changed = truth.covered("change")
    if not changed:
        assert answer == ("No flood change or fire change.",)
        return
    sentences = {text.split()[0]: text for text in answer[0].lower().split(". ")}
    assert set(sentences) == set(changed)
    for name, text in sentences.items():
        parts = list(components(changed[name]))
        assert f"in {len(parts)} places" in text if len(parts) > 1 else "places" not in text
        largest = [truth.place(part) for part in parts if part.sum() == max(map(np.sum, parts))]
        assert re.search("at the ([a-z ]+),", text)[1] in largest
        share(text, changed[name])


def judge_relation(truth, question, answer):
    (y, x), (anchor_y, anchor_x) = (np.nonzero(truth.the(*one)) for one in re.findall(PHRASE, question))
    holds = {
        "above": y.max() < anchor_y.min(),
        "below": y.min() > anchor_y.max(),
        "to the left": x.max() < anchor_x.min(),
        "to the right": x.min() > anchor_x.max(),
    }
    assert all(holds[direction] for direction in answer[0].lower().rstrip(".").split(" and "))


def judge_reason(truth, question, answer):
    if "nearer" in question:
        anchor = middle(truth.the(*re.search(PHRASE, question).groups()))
        options = re.findall(rf"\ban? {NOUN}", question)
        gaps = {noun: min(math.dist(anchor, middle(one)) for one in truth.all_of(noun)) for noun in options}
        assert len(gaps) == 2 and re.search(NOUN, answer[0])[1] == min(gaps, key=gaps.get)
    elif "route" in question:
        line = np.s_[truth.height // 2] if "left to right" in question else np.s_[:, truth.width // 2]
        met = sum(one[line].any() for one in truth.all_of(re.search(NOUN, question)[1]))
        assert number(answer[0].split()[3]) == met if met else answer == ("Yes, it is clear.",)
    else:
        pixels = truth.covered()[question.rstrip(".").split()[-1]]
        assert truth.complete()
        share(answer[0], pixels)
        if side := re.search(r"mostly in the (\w+) half", answer[0]):
            y, x = np.nonzero(pixels)
            offset = (
                (x + 0.5 - truth.width / 2) if side[1] in ("left", "right") else (y + 0.5 - truth.height / 2)
            )
            assert np.mean(offset < 0 if side[1] in ("left", "top") else offset > 0) > 0.5


JUDGES = {
    "classify": judge_classify,
    "classify_multi": judge_classify_multi,
    "classify_region": judge_region_class,
    "caption": judge_caption,
    "caption_detailed": judge_caption,
    "caption_region": judge_region_caption,
    "presence": judge_presence,
    "count": judge_count,
    "compare": judge_compare,
    "choose": judge_choose,
    "detect": judge_shapes("box"),
    "detect_rotated": judge_shapes("rotated_box"),
    "detect_points": judge_shapes("point"),
    "ground": judge_shapes("box"),
    "ground_rotated": judge_shapes("rotated_box"),
    "caption_grounded": judge_grounded_caption,
    "segment": judge_shapes("mask"),
    "segment_semantic": lambda truth, _, answer: same(answer, list(truth.covered().items()), "mask"),
    "change_caption": judge_change_caption,
    "change_boxes": judge_change_boxes,
    "change_mask": lambda truth, _, answer: same(answer, list(truth.covered("change").items()), "mask"),
    "relation": judge_relation,
    "reason": judge_reason,
    "video_classify": judge_classify,
    "video_caption": judge_caption,
}


def judge(truth, conversation):
    question, answer = (message.parts for message in conversation.messages)
    asked = question[1] if conversation.task.endswith("_region") else question[0]
    if conversation.task == "segment" and len(question) > 1:
        label, pixels = truth.in_region(question[1])
        assert ENGLISH[label][0] in asked
        same(answer, [(label, pixels)], "mask")
    else:
        JUDGES[conversation.task](truth, asked, answer)


def test_there_is_a_judge_for_each_of_25_tasks():
    assert len(JUDGES) == 25 and {*JUDGES, "vqa"} == set(TASKS)


@pytest.mark.parametrize(
    "windows", [None, WindowConfig(min_side=16, max_side=80, per_visit=2, scan_sides=(32,))]
)
def test_every_answer_is_true_of_its_view(windows):
    settings = QuestionConfig(other_tasks=2, windows=windows)
    tasks, orientations = Counter(), set()
    for seed in range(150):
        rng = np.random.default_rng(seed)
        record, paintings, maps = random_record(rng)
        for example in derive(record, open_scene(record.media), settings, rng):
            truth = Truth(record, paintings, maps, example.view, windowed=bool(windows))
            assert example.view.size == (truth.width, truth.height)
            orientations.add((example.view.flip, example.view.turns))
            for conversation in example.conversations:
                judge(truth, conversation)
                tasks[conversation.task] += 1
    assert len(orientations) == 8
    assert min(tasks[task] for task in JUDGES) >= 10, tasks


def test_every_evaluation_answer_is_true_and_repeatable():
    for seed in range(40):
        record, paintings, maps = random_record(np.random.default_rng(seed))
        scene, truth = open_scene(record.media), Truth(record, paintings, maps, View.whole((WIDTH, HEIGHT)))
        first, second = (evaluation_conversations(record, scene, TASKS) for _ in range(2))
        assert repr(first) == repr(second)
        for conversation in first:
            judge(truth, conversation)


def test_the_judges_notice_a_view_that_is_mirrored_without_its_labels():
    caught = set()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        record, paintings, maps = random_record(rng)
        (example,) = derive(record, open_scene(record.media), QuestionConfig(flips=False), rng)
        truth = Truth(record, paintings, maps, View(example.view.window, flip=True))
        for conversation in example.conversations:
            try:
                judge(truth, conversation)
            except (AssertionError, ValueError):
                caught.add(conversation.task)
    assert caught >= {
        task for task in JUDGES if re.search("detect|ground|segment|change|region|relation|detail", task)
    }
