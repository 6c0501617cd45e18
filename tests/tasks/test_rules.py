import pytest

from eov_jax.data.records import Object, Record
from eov_jax.data.simulator import simulate
from eov_jax.data.synthesis.prompts import Draft, read_draft, read_verdict
from eov_jax.data.synthesis.rules import objection
from eov_jax.data.tasks.derive import evaluation_conversations
from eov_jax.data.tasks.evidence import Evidence
from eov_jax.data.views import View
from eov_jax.sensors.media import Media
from eov_jax.sensors.scene import open_scene

# Two ships at the top left and one at the top right; one storage tank at the bottom right.
PORT = Record(
    media=(Media(path="port.jpg", size=(100, 100)),),
    labels=("harbour",),
    label_choices=("harbour", "desert"),
    objects=(
        Object(label="ship", box=(5, 5, 15, 15)),
        Object(label="ship", box=(20, 10, 30, 20)),
        Object(label="ship", box=(70, 5, 80, 15)),
        Object(label="storage_tank", box=(85, 80, 95, 90)),
    ),
    classes=("ship", "storage_tank", "airplane", "tank"),
)


def rule_against(text, question="", record=PORT):
    scene = open_scene(record.media)
    found = objection(Draft(text, question), Evidence(record, scene, View.whole(scene.size)))
    return found and found.partition(":")[0]


@pytest.mark.parametrize(
    ("text", "rule"),
    [
        ("A harbour with three ships and a storage tank.", None),
        ("3 large ships lie along the top, and a single storage tank stands in the lower right.", None),
        ("Two ships are at the top left, while one ship is in the north-east.", None),
        ("At the bottom right, a storage tank.", None),
        ("A harbour with no airplanes or tanks.", None),
        ("A harbour with ships. Airplanes are absent.", None),
        ("There are no ships at the bottom of the harbour.", None),
        ("A ship lies to the left of the storage tank.", None),
        ("The storage tank is below the ships.", None),
        ("A harbour at the edge of a desert.", None),
        ("The ships in the harbour are not moving.", None),
        ("One of the ships is apart from the others.", None),
        ("A harbour with four ships.", "count"),
        ("A pair of ships in a harbour.", "count"),
        ("Twenty-three ships.", "count"),
        ("Three ships at the top left.", "count"),
        ("Several storage tanks.", "count"),
        ("Three ships and an airplane.", "class"),
        ("A harbour with no airplanes but a tank.", "class"),
        ("A harbour without any ships.", "class"),
        ("Three ships in a desert.", "class"),
        ("A lovely day.", "class"),
        ("A storage tank in the upper left corner.", "position"),
        ("In the south-west, a ship.", "position"),
        ("A ship in the middle of the harbour.", "position"),
        ("The storage tank is to the left of a ship.", "position"),
        ("A harbour. A harbour.", "repeat"),
        ("A harbour with " + "ships and more " * 6, "repeat"),
        ("According to the facts, there are three ships.", "form"),
    ],
)
def test_captions(text, rule):
    assert rule_against(text) == rule


@pytest.mark.parametrize(
    ("question", "answer", "rule"),
    [
        ("How many ships are there?", "Three, all at the top.", None),
        ("How many ships are there?", "There are 5.", "count"),
        ("How many ships are on the right?", "Two.", "count"),
        ("How many airplanes are there?", "None.", None),
        ("How many airplanes are there?", "Two.", "class"),
        ("Is there an airplane?", "No, only ships.", None),
        ("Is there an airplane?", "Yes.", "class"),
        ("Are there ships?", "No.", "class"),
        ("Why is the airplane parked?", "To refuel.", "class"),
        ("What is the place for?", "Moving fuel, because three ships wait near a storage tank.", None),
    ],
)
def test_questions(question, answer, rule):
    assert rule_against(answer, question) == rule


def test_captions_derived_from_a_scene_pass_there_and_mostly_fail_elsewhere():
    records, caught = [simulate("optical", 0, index) for index in range(101)], 0
    for record, other in zip(records[1:], records, strict=False):
        (caption,) = evaluation_conversations(record, open_scene(record.media), ["caption_detailed"])
        (text,) = caption.messages[1].parts
        assert rule_against(text, record=record) is None, text
        caught += rule_against(text, record=other) is not None
    assert caught >= 95


def test_replies_are_read_strictly():
    assert read_draft('**Caption:** "Two\nships."', "caption") == Draft("Two ships.")
    assert read_draft("Sure!\n**Question:** Why?\n**Answer:** Fuel.", "question") == Draft("Fuel.", "Why?")
    for reply in ("", "Why? Fuel.", "Question: Why?\nAnswer:", "Q: Why? A: Fuel. Q: How? A: Pipes."):
        assert read_draft(reply, "question") is None
    verdicts = [
        read_verdict(reply) for reply in ("Yes.", "**No**, it is not", "Nothing shows it", "Maybe yes")
    ]
    assert verdicts == [True, False, None, None]
