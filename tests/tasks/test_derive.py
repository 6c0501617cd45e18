import re
from collections import Counter

import numpy as np
import pytest
import shapely

from eov_jax.config import QuestionConfig, WindowConfig
from eov_jax.data.facts import shape_of
from eov_jax.data.records import LabelMap, Object, Record, Turn
from eov_jax.data.simulator import simulate
from eov_jax.data.tasks.derive import derive, evaluation_conversations
from eov_jax.data.tasks.evidence import Evidence
from eov_jax.data.tasks.regions import parse_question
from eov_jax.data.tasks.words import counted, plural, words
from eov_jax.data.views import View, draw_window
from eov_jax.errors import EovError
from eov_jax.sensors.media import Media
from eov_jax.sensors.scene import open_scene

SHIP = Object(label="ship", box=(10, 20, 58, 41), polygons=[(10, 22, 55, 20, 58, 41)])
WINDOWS = WindowConfig(min_side=100, max_side=200, per_visit=3, scan_sides=(160,))
CHAT = (Turn(role="user", content="Is it moored?"), Turn(role="assistant", content="No."))


def record_of(size=(400, 300), sensor="optical", **facts):
    # The file does not exist, so any test that passes has decoded no pixels.
    return Record(id="17", media=(Media(path="missing.jpg", size=size, sensor=sensor),), **facts)


def only(windows=None, **rates):
    return QuestionConfig(tasks=rates, other_tasks=0, windows=windows)


def visits(record, settings, count=200):
    scene, rng = open_scene(record.media), np.random.default_rng(0)
    return [derive(record, scene, settings, rng) for _ in range(count)]


def asked(record, settings, count=200):
    return [one for visit in visits(record, settings, count) for e in visit for one in e.conversations]


def texts(conversation):
    return tuple(
        "".join(p if isinstance(p, str) else f"<{p.kind}>" for p in m.parts) for m in conversation.messages
    )


def test_rates_are_means_and_questions_of_a_view_differ():
    objects = [Object(label=name, box=(0, 0, 9, 9)) for name in ("ship", "tank", "plane")]
    record = record_of(labels=("port",), objects=objects)
    examples = [example for (example,) in visits(record, only(classify=0.25, detect=2, count=0), 800)]
    counts = Counter(one.task for example in examples for one in example.conversations)
    assert (
        set(counts) == {"classify", "detect"} and counts["detect"] == 1600 and 160 < counts["classify"] < 240
    )
    for example in examples:
        answers = [repr(one.messages[1]) for one in example.conversations]
        assert len(set(answers)) == len(answers)


def test_a_visit_asks_something_however_low_the_rates():
    assert {texts(one)[1] for one in asked(record_of(labels=("port",)), only(classify=0.01, detect=1))} == {
        "port"
    }
    assert all(visits(record_of(objects=[SHIP]), only(WINDOWS, classify_region=0.01)))
    for task in ("presence", "segment", "ground"):
        assert all(visits(record_of(classes=["ship"]), only(**{task: 1})))
    twins = [SHIP.model_copy(update={"box": (10, 20, 58, 41 + step / 9)}) for step in range(9)]
    assert texts(asked(record_of(objects=twins), only(segment=1))[0]) == (
        "Segment the ship in <box>.",
        "<mask>",
    )


def test_a_record_with_nothing_to_ask_and_an_unknown_task_are_named():
    with pytest.raises(EovError, match=r"record '17'.*nothing to ask"):
        visits(record_of(labels=("port",)), only(detect=1))
    with pytest.raises(EovError, match="unknown task 'detection'"):
        visits(record_of(labels=("port",)), only(detection=1))


def test_given_text_goes_only_with_the_whole_unflipped_image():
    ship = SHIP.model_copy(update={"phrases": ("The ship on the left.",)})
    record = record_of(objects=[ship], labels=["port"], captions=["One.", "Two."], conversations=[CHAT])
    for whole, *windows in visits(record, QuestionConfig(windows=WINDOWS), 30):
        assert whole.view == View.whole((400, 300)) and windows
        said = [texts(one) for one in whole.conversations]
        assert {"One.", "Two.", "No.", "port"} <= {answer for _, answer in said}
        assert any(question.endswith(" the ship on the left.") for question, _ in said)
        elsewhere = " ".join(
            text for example in windows for one in example.conversations for text in texts(one)
        )
        assert not re.search(r"moored|port\b|One\.|on the left\.", elsewhere)
    assert len(visits(record, QuestionConfig(), 1)[0]) == 1  # with no windows, all share one view
    assert {one.task for one in asked(record, only(classify=1))} == {"classify"}
    assert len({visit[0].view for visit in visits(record, only(classify=1))}) == 8


def test_natural_pictures_stay_upright():
    views = {visit[0].view for visit in visits(record_of(sensor="natural", labels=["cat"]), only(classify=1))}
    assert {(view.flip, view.turns) for view in views} == {(False, 0), (True, 0)}


def test_text_alone_and_unequal_pictures_are_used_as_they_are():
    pair = (Media(path="a.jpg", size=(400, 300)), Media(path="b.jpg", size=(50, 80)))
    for record in (Record(media=(), conversations=[CHAT]), Record(media=pair, objects=[SHIP])):
        for (example,) in visits(record, QuestionConfig(windows=WINDOWS), 10):
            assert example.view == View.whole(open_scene(record.media).size)


def test_windows_follow_their_settings():
    rng = np.random.default_rng(0)
    sides = [(w := draw_window((999, 999), None, WINDOWS, rng))[2] - w[0] for _ in range(2000)]
    assert (min(sides), max(sides)) == (100, 200) and abs(np.median(sides) - 141) < 4  # the geometric mean
    for _ in range(500):
        x1, x2, y1, y2 = *sorted(rng.uniform(0, 400, 2)), *sorted(rng.uniform(0, 150, 2))
        window = shapely.box(*draw_window((400, 150), (x1, y1, x2, y2), WINDOWS, rng))
        assert shapely.box(0, 0, 400, 150).covers(window) and window.covers(shapely.box(x1, y1, x2, y2))
    found = [
        texts(one)[1] != "None."
        for one in asked(record_of((4000, 3000), objects=[SHIP]), only(WINDOWS, detect=1))
    ]
    assert len(found) > 590 and 0.64 < np.mean(found) < 0.76
    small = visits(record_of((100, 80), objects=[SHIP]), only(WINDOWS, detect=1), 10)
    assert all(example.view.is_whole((100, 80)) for (example,) in small)


def test_a_slanted_object_is_cut_by_its_outline_and_not_its_box():
    corners = (10, 0, 100, 90, 90, 100, 0, 10)
    record = record_of(objects=[Object(label="ship", rotated_box=corners)])
    scene = open_scene(record.media)
    assert Evidence(record, scene, View((55, 0, 155, 40))).absent == ["ship"]
    (sighting,) = Evidence(record, scene, View((0, 0, 60, 200))).seen
    left = shapely.Polygon(np.reshape(corners, (4, 2))) & shapely.box(0, 0, 60, 200)
    np.testing.assert_allclose(sighting.box, left.bounds, atol=1)
    found, exact = shapely.Polygon(sighting.shape("rotated_box").corners), left.minimum_rotated_rectangle
    assert (found & exact).area / (found | exact).area > 0.85


def test_polygons_fill_the_pixels_whose_centres_they_hold():
    rng = np.random.default_rng(0)
    y, x = np.mgrid[:100, :120] + 0.5
    for _ in range(50):
        hull = shapely.MultiPoint(rng.uniform(-10, 130, (6, 2))).convex_hull
        item = Object(label="field", polygons=[shapely.get_coordinates(hull)[:-1].ravel().tolist()])
        wrong = shape_of(item, "mask", (120, 100)).mask != shapely.contains_xy(hull, x, y)
        assert (shapely.distance(hull.exterior, shapely.points(x[wrong], y[wrong])) < 0.3).all()
    assert shape_of(Object(label="ship", box=(0, 0, 5, 5)), "mask", (9, 9)) is None


@pytest.mark.parametrize("rle", [{"size": (4, 3), "counts": "156"}, {"size": (3, 4), "counts": "9999"}])
def test_a_run_length_mask_that_does_not_fit_is_refused(rle):
    with pytest.raises(EovError, match="`rle`"):
        shape_of(Object(label="ship", rle=rle), "mask", (4, 3))


@pytest.mark.parametrize("one_class", [False, True])
def test_yes_and_no_are_balanced(one_class):
    records = [simulate("optical", 0, index) for index in range(600)]
    if one_class:  # as in a set of ships, every image of which has one
        records = [r.model_copy(update={"objects": r.objects[:1], "classes": None}) for r in records]
    rng, settings = np.random.default_rng(0), only(presence=1, classify=1)
    examples = [derive(record, open_scene(record.media), settings, rng)[0] for record in records]
    answers = [
        texts(one)[1] for example in examples for one in example.conversations if one.task == "presence"
    ]
    assert len(answers) > 400 and 0.45 < answers.count("Yes.") / len(answers) < 0.55


def test_choices_are_shuffled_and_wordings_vary():
    record = record_of(labels=["port"], label_choices=["farm", "port", "sea", "town", "wood"], objects=[SHIP])
    letters = Counter(texts(one)[1] for one in asked(record, only(choose=1), 800))
    assert set(letters) == set("ABCD") and min(letters.values()) > 160
    wordings = Counter(texts(one)[0] for one in asked(record, only(detect=1)))
    assert len(wordings) > 2 and wordings.most_common(1)[0][0] == "Detect all ships."


def test_the_ship_is_never_one_of_several():
    record = record_of(
        objects=[SHIP, SHIP.model_copy(update={"polygons": ((90, 90, 120, 90, 99, 99),), "box": None})]
    )
    answers = {
        answer for question, answer in map(texts, asked(record, only(segment=3))) if "the ship." in question
    }
    assert answers == {"Several: <mask><mask>"}
    capped = asked(record, only(segment=3).model_copy(update={"max_masks": 1}))
    assert {texts(one)[1] for one in capped} == {"<mask>"}


def test_pixels_that_a_map_does_not_reach_are_not_called_empty():
    values = np.where(np.arange(400) < 200, np.nan, np.zeros((300, 1), np.float32))
    record = record_of(label_map=LabelMap(media=Media(content=values), classes={1: "water"}))
    scene = open_scene(record.media)
    assert Evidence(record, scene, View((0, 0, 300, 300))).cover.absent == []
    assert Evidence(record, scene, View((200, 0, 400, 300))).cover.absent == ["water"]


def test_evaluation_asks_plainly_and_scores_each_given_answer():
    follow_up = (Turn(role="user", content="Where?"), Turn(role="assistant", content=(SHIP,), task="segment"))
    record = record_of(
        labels=["Sea_Port"],
        objects=[SHIP],
        classes=["ship", "storage_tank"],
        captions=["One.", "Two."],
        conversations=[CHAT + follow_up],
    )
    conversations = evaluation_conversations(record, open_scene(record.media))
    assert [(one.task, *texts(one)) for one in conversations] == [
        ("vqa", "Is it moored?", "No."),
        ("segment", "Is it moored?", "No.", "Where?", "<mask>"),
        ("caption", "Describe the image.", "One."),
        ("classify", "Classify the scene.", "Sea_Port"),
        ("count", "How many ships are there?", "1"),
        ("detect", "Detect all ships.", "<box>"),
        ("detect", "Detect all storage tanks.", "None."),
        ("ground", "Locate the ship.", "<box>"),
        ("segment", "Segment the ship.", "<mask>"),
    ]
    assert conversations[2].references == ("One.", "Two.")
    assert [one.task for one in evaluation_conversations(record, open_scene(record.media), ["vqa"])] == [
        "vqa"
    ]


@pytest.mark.parametrize(
    ("label", "one", "several"),
    [
        ("storage_tank", "a storage tank", "storage tanks"),
        ("small-vehicle", "a small vehicle", "small vehicles"),
        ("OtherVehicle", "an other vehicle", "other vehicles"),
        ("Person", "a person", "people"),
        ("aircraft", "an aircraft", "aircraft"),
        ("overpass", "an overpass", "overpasses"),
        ("Expressway-toll-station", "an expressway toll station", "expressway toll stations"),
        ("utility pole", "a utility pole", "utility poles"),
        ("chimney", "a chimney", "chimneys"),
        ("SAMSite", "a SAM site", "SAM sites"),
    ],
)
def test_labels_read_as_words(label, one, several):
    assert (counted(label, 1), plural(label)) == (one, several) and one.endswith(words(label))


def test_regions_in_a_question():
    before, box, between, point = parse_question(
        "Is <region>[10, 20, 58.5, 41]</region> by <REGION>3 4</region>"
    )
    assert (before, between) == ("Is ", " by ")
    assert (box.kind, box.label, box.coordinates) == ("box", "", (10, 20, 58.5, 41)) and point.kind == "point"
    plain = "Is the region [10, 20, 58, 41] < (1, 2) <box>?"
    assert parse_question(plain) == (plain,)


@pytest.mark.parametrize(
    ("region", "cause"),
    [
        ("<region>1 2 3 4", "do not pair up"),
        ("<region>1 2 3</region>", "cannot read"),
        ("<region>1 2 nan 4</region>", "cannot read"),
        ("<region>9 9 3 4</region>", "is empty"),
        ("<region>1 2 300 4</region>", "outside the image, which is 100x50"),
    ],
)
def test_a_bad_region_is_explained(region, cause):
    with pytest.raises(EovError, match=cause):
        parse_question(f"What is in {region}?", (100, 50))
