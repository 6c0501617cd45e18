"""The importers of conversations, questions and captions."""

import os

import pytest

from eov_jax.data.importers.markup import split_boxes
from eov_jax.data.records import Object
from eov_jax.errors import EovError
from tests.label_files import imported, picture, write, write_lines

SHIP = Object(label="a ship", box=(20, 20, 100, 40))


def llava(question, answer, **fields):
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    return {"image": "a.png", "conversations": turns, **fields}


def said(record):
    return [[turn.content for turn in turns] for turns in record.conversations]


def files(record):
    return [os.path.basename(media.path) for media in record.media]


@pytest.fixture
def root(tmp_path):
    for name in "ab":
        picture(tmp_path / f"set/images/{name}.png")
    return tmp_path / "set"


@pytest.mark.parametrize(
    ("convention", "text"),
    [
        ("geochat", "<p>a ship</p> {<10><20><50><40>}"),
        ("vrsbench", "<p>a ship</p>{<10><20><50><40>}"),
        ("qwen", "<ref>a ship</ref><box>(100,200),(500,400)</box>"),
        ("qwen", "<|object_ref_start|>a ship<|object_ref_end|><|box_start|>(100,200),(500,400)<|box_end|>"),
        ("qwen", '```json\n[{"bbox_2d": [100, 200, 500, 400], "label": "a ship"}]\n```'),
        ("0-1000", "<ref>a ship</ref><box>[[100, 200, 500, 400]]</box>"),
        ("0-1", "<p>a ship</p> [0.1, 0.2, 0.5, 0.4]"),
        ("pixels", "<p>a ship</p> [20, 20, 100, 40]"),
    ],
)
def test_every_convention_gives_the_same_box_and_none_is_guessed(convention, text):
    assert split_boxes(text, convention, (200, 100)) == [SHIP]
    assert split_boxes(text, "text", (200, 100)) == [text]
    with pytest.raises(ValueError, match="declare"):
        split_boxes(text, None, (200, 100))


def test_geochat_turns_counter_clockwise_in_pixels():
    (upright,) = split_boxes("{<40><45><60><55>|<90>}", "geochat", (200, 100))
    assert upright.rotated_box == pytest.approx((95, 70, 95, 30, 105, 30, 105, 70))
    text = "See <p>two cars</p> {<0><0><9><9>|<0>}<delim>{<5><5><9><9>|<-30>}{<1><1><2><2>} by <p>a road</p>."
    parts = split_boxes(text, "geochat", (100, 100))
    assert [getattr(part, "label", part) for part in parts] == ["See ", *["two cars"] * 3, " by a road."]


def test_arrays_and_lines_of_both_styles_give_one_record_a_scene(root):
    typed = [{"type": "image", "image": f"file://{root}/images/b.png"}, {"type": "text", "text": "Typed?"}]
    rows = [
        llava("<image>\nWhat?", "This."),
        {"messages": [{"role": "user", "content": typed}, {"role": "assistant", "content": "Yes."}]},
        llava("[refer] <p>a ship</p>\n<image>", "{<10><20><50><40>}"),
        llava("Unanswered?", ""),
        llava("Text alone?", "Yes.", image=None),
        llava(
            "<video> When?",
            "Then.",
            image=None,
            video=["a.png", "b.png"],
            timestamp=["2020-10-01", "2020-9-1"],
        ),
    ]
    records = imported(root, "llava", write(root / "array.json", [rows[:2], *rows[2:]]), "--boxes", "geochat")
    assert imported(root, "messages", write_lines(root / "lines.json", rows), "--boxes", "geochat") == records
    a, b, text, series = records
    assert said(a) == [["What?", "This."], ["[refer] a ship", (SHIP,)]]
    assert [turns[-1].task for turns in a.conversations] == [None, "ground"]
    assert (files(b), said(b), text.media) == (["b.png"], [["Typed?", "Yes."]], ())
    assert (files(series), series.media[0].date) == (["b.png", "a.png"], "2020-09-01")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (llava("<image><image>", "x"), "marks 2 pictures, but 1"),
        (llava("q", "{<10><20><50>}"), "malformed"),
        (llava("q", "{<100><200><500><400>}"), "far outside 0 to 100"),
        ({"image": "a.png", "conversations": [{"from": "human", "value": "q"}]}, "end in an answer"),
        ({"image": "a.png"}, "'conversations' is missing"),
        (llava("q", "a", image="https://example.invalid/a.png"), "address"),
    ],
)
def test_a_bad_conversation_names_its_line(root, row, message):
    with pytest.raises(EovError, match=f"x.jsonl:3.*{message}"):
        imported(
            root, "llava", write_lines(root / "x.jsonl", [llava("q", "a"), "", row]), "--boxes", "geochat"
        )


def test_an_array_cut_short_is_refused(root):
    with pytest.raises(EovError, match="cut short"):
        imported(root, "llava", write_lines(root / "x.json", ["[", llava("q", "a"), ","]))


def test_vrsbench_evaluation_files(root):
    rows = [
        {"question": "a ship", "ground_truth": "{<10><20><50><40>}", "type": "ref", "unique": True},
        {"question": "How many?", "ground_truth": 0, "type": "object quantity"},
        {"question": "Describe it.", "ground_truth": "A port.", "type": "caption"},
    ]
    (record,) = imported(
        root, "vrsbench", write(root / "x.json", [{"image_id": "a.png", **row} for row in rows])
    )
    assert [(turn.content, turn.task, turn.group) for _, turn in record.conversations] == [
        ((SHIP,), "ground", "unique"),
        ("0", None, "object quantity"),
        ("A port.", "caption", None),
    ]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_sarlang_tables_as_spreadsheets_save_them(root, separator):
    lines = [
        "\ufeffSARLANG",
        " Image Name |Application| Question|Answer ",
        "|||",
        'old\\a.png|count|"A, or\nB?"|2',
    ]
    (record,) = imported(root, "sarlang", write(root / "x.csv", "\r\n".join(lines).replace("|", separator)))
    assert (files(record), record.media[0].sensor, said(record)) == (["a.png"], "sar", [["A, or\nB?", "2"]])
    assert record.conversations[0][-1].group == "count"


def test_earthmind_fuses_unless_a_sensor_is_chosen(tmp_path):
    picture(tmp_path / "rgb/img/a.png"), picture(tmp_path / "sar/img/a.png")
    row = {
        "file_name": "a.json",
        "question": "Q?",
        "answer": "B",
        "task_type": "t",
        "candidate": ["A. x", "B. y"],
    }
    labels = write(tmp_path / "json/object_counting_all_unmatched.json", [row])
    (fused,), (radar,) = (
        imported(tmp_path, "earthmind", labels, *more) for more in ([], ["--sensor", "sar"])
    )
    assert [media.sensor for media in fused.media] == ["optical", "sar"] and radar.media == fused.media[1:]
    assert (said(fused), fused.conversations[0][-1].task) == ([["Q?\nA. x\nB. y", "B"]], "choose")


def test_rsvqa_joins_by_id_and_leaves_out_stubs(root):
    question = {
        "id": 5,
        "img_id": "a",
        "type": "comp",
        "question": "More?",
        "answers_ids": [8],
        "active": True,
    }
    write(root / "LR_split_val_questions.json", {"questions": [{"id": 4, "active": False}, question]})
    write(
        root / "LR_split_val_answers.json",
        {"answers": [{"id": 5, "active": False}, {"id": 8, "answer": "no"}]},
    )
    (record,) = imported(root, "rsvqa", root)
    assert (said(record), record.conversations[0][-1].group) == ([["More?", "no"]], "comp")


def test_captions_of_one_split_and_of_pairs(root):
    entries = [
        {"filename": f"{name}.png", "split": split, "sentences": [{"raw": " a road ."}] * 2}
        for name, split in (("a", "train"), ("b", "test"))
    ]
    labels = write(root / "x.json", {"images": entries})
    with pytest.raises(EovError, match="test, train; choose"):
        imported(root, "captions", labels)
    (record,) = imported(root, "captions", labels, "--split", "test")
    assert (files(record), record.captions) == (["b.png"], ("a road .", "a road ."))
    picture(root / "images/test/A/b.png"), picture(root / "images/test/B/b.png")
    (pair,) = imported(root, "captions", write(labels, {"images": [{**entries[1], "changeflag": 1}]}))
    assert [media.path[-7:] for media in pair.media] == ["A/b.png", "B/b.png"]
