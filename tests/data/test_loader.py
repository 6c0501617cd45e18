from collections import Counter
from itertools import islice

import jax
import numpy as np
import pytest

from eov_jax.config import QuestionConfig, SensorRecipe
from eov_jax.data.loader import Lane, Loader, first_cursors
from eov_jax.data.packing import RowShape, segments_of
from eov_jax.data.sources import open_source
from eov_jax.data.stream import Share, Stream
from eov_jax.errors import EovError
from eov_jax.prompt.prompter import Prompter
from tests.models import toy_config, toy_tokenizer
from tests.runs import write_boxes

PROMPTER = Prompter(toy_config(), toy_tokenizer())
CHATS = [
    [{"role": "user", "content": f"Q{n}"}, {"role": "assistant", "content": "a" * n}] for n in range(1, 13)
]


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    folder = tmp_path_factory.mktemp("records")
    boxes = open_source(write_boxes(folder, "boxes", 30))
    chats = open_source(write_boxes(folder, "chats", 10, conversations=CHATS))
    questions = QuestionConfig(tasks={"detect": 1, "count": 0.5, "vqa": 1}, other_tasks=0)
    return Stream([Share(boxes, range(30)), Share(chats, range(10), 3)], questions, SensorRecipe(), (0, 1))


def loader_of(stream, strips=3):
    return Loader(stream, PROMPTER, RowShape(160, strips, PROMPTER.strip_length), rows=4)


def test_an_epoch_visits_each_record_as_often_as_its_weight(stream):
    assert stream.epoch_length == 60
    visits = Counter(stream[position].name.split("'")[1] for position in range(60))
    assert visits == {f"boxes{n}": 1 for n in range(30)} | {f"chats{n}": 3 for n in range(10)}


def test_branches_that_overflow_repeat_the_prefix_and_none_is_lost(stream):
    visit = next(stream[position] for position in range(9) if "chats" in stream[position].name)
    segments = segments_of(visit, PROMPTER, 160)
    assert len(segments) > 1 and all(segment.tokens <= 160 and segment.patches for segment in segments)
    assert sum(len(segment.branches) for segment in segments) == len(visit.examples[0].conversations)


def test_lanes_take_every_segment_once_and_all_see_the_mixture(stream):
    loader, taken, drawn = loader_of(stream), Counter(), Counter()
    for number in range(4):
        lane = Lane(loader, number, first_cursors(1)[0])
        names = []
        while lane.cursor[0, 0] < 30:
            names += [segment.name for segment in lane.next_segments()]
        assert {"boxes" in name for name in names} == {True, False}
        taken.update(names + [segment.name for segment in lane._waiting])
        last, count = lane.cursor[0]
        drawn.update(segment.name for visit in range(last) for segment in lane._plan(visit))
        drawn.update(segment.name for segment in lane._plan(last)[:count])
    assert taken == drawn


def test_any_split_of_the_lanes_resumes_with_the_same_rows(stream):
    loader = loader_of(stream)
    whole = list(islice(loader.batches(range(4), first_cursors(4)), 6))
    for lanes in ([0, 1], [2], [3]):
        resumed = islice(loader.batches(lanes, whole[2][1]), 3)
        for (batch, _), (expected, _) in zip(resumed, whole[3:], strict=True):
            for found, wanted in zip(*map(jax.tree.leaves, (batch, expected)), strict=True):
                np.testing.assert_array_equal(found, wanted[lanes])


def test_a_record_with_more_pictures_than_a_row_holds_is_named(stream):
    with pytest.raises(EovError, match=r"\.jsonl:\d+.*raise batch\.row_strips"):
        next(loader_of(stream, strips=0).batches([0], first_cursors(4)))
