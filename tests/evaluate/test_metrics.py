import json
import shutil

import numpy as np
import pytest

from eov_jax.errors import EovError
from eov_jax.evaluate import captions, words
from eov_jax.evaluate.overlap import ious
from eov_jax.evaluate.predictions import Prediction, Said, read_predictions
from eov_jax.evaluate.protocols import find_protocol
from eov_jax.evaluate.scores import format_scores, score
from eov_jax.slis.shapes import Shape, mask_shape

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
needs_java = pytest.mark.skipif(not shutil.which("java"), reason="the reference needs Java")


def rows_of(task, pairs, size=(100, 100), **columns):
    """`pairs` are of truth and answer, each a text or a list of shapes."""

    def said(value):
        return Said(text=value) if isinstance(value, str) else Said(text="None.", objects=value)

    return [
        Prediction(
            dataset="set",
            task=task,
            size=size,
            truth=said(truth),
            answer=said(answer),
            **{key: values[index] for key, values in columns.items()},
        )
        for index, (truth, answer) in enumerate(pairs)
    ]


def scores_of(task, pairs, protocol=None, **columns):
    return score(rows_of(task, pairs, **columns), find_protocol(protocol))[f"set/{task}"].scores


def box(*coordinates, score=1.0, label="ship"):
    return Shape(label, {2: "point", 4: "box", 8: "rotated_box"}[len(coordinates)], coordinates, score)


def turned(shape):
    return Shape(shape.label, "rotated_box", tuple(shape.corners.ravel().tolist()), shape.score)


def random_detections(seed, images=12):
    rng = np.random.default_rng(seed)

    def near(shape):
        moved = np.array(shape.coordinates) + rng.normal(0, 2, 4)
        return box(*moved.tolist(), score=rng.random(), label=shape.label)

    def anywhere(count):
        corners = rng.uniform(0, 50, (count, 2))
        boxes = np.c_[corners, corners + rng.uniform(20, 40, (count, 2))]
        return [
            box(*each.tolist(), score=rng.random(), label=rng.choice(["a", "b", "c"]).item())
            for each in boxes
        ]

    truths = [anywhere(rng.integers(7)) for _ in range(images)]
    return [(true, [near(s) for s in true for _ in range(rng.integers(3))] + anywhere(2)) for true in truths]


def test_boxes_that_do_not_touch_have_no_overlap():
    assert ious([box(0.1, 0.1, 0.2, 0.2)], [box(0.3, 0.3, 0.4, 0.4)]) == 0


def test_rotated_boxes_overlap_as_polygons():
    diamond, square = box(1, 0, 2, 1, 1, 2, 0, 1), box(0, 0, 2, 2)
    bow_tie = box(0, 0, 2, 2, 2, 0, 0, 2)
    np.testing.assert_allclose(ious([diamond, bow_tie], [square, diamond]), [[0.5, 1], [1, 0.5]])


def test_grounding_by_a_worked_example():
    true = [box(0, 0, 10, 10)]
    scores = scores_of("ground", [(true, true), (true, [box(0, 0, 10, 20), *true]), (true, "Over there")])
    assert (scores["p@0.5"], scores["p@0.6"], scores["unparsed"]) == (2 / 3, 1 / 3, 1)
    assert (scores["mean_iou"], scores["cumulative_iou"]) == (1.5 / 3, 200 / 400)


def test_vrsbench_adds_one_to_each_side():
    scores = scores_of("ground", [([box(10, 10, 12, 12)], [box(11, 10, 13, 12)])], "vrsbench")
    assert (scores["grid_p@0.5"], scores["grid_p@0.7"], scores["p@0.5"]) == (1, 0, 0)
    assert scores["mean_iou"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("seed", range(4))
def test_average_precision_equals_pycocotools(seed):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    pairs = random_detections(seed)

    def annotations(side):
        listed = [(image, shape) for image, pair in enumerate(pairs) for shape in pair[side]]
        return [
            {"id": number, "image_id": image, "category_id": ord(shape.label), "score": shape.score}
            | {"bbox": [*shape.corners[0], *(shape.corners[2] - shape.corners[0])], "area": 1, "iscrowd": 0}
            for number, (image, shape) in enumerate(listed, 1)
        ]

    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": image} for image in range(len(pairs))],
        "categories": [{"id": ord(label)} for label in "abc"],
        "annotations": annotations(0),
    }
    truth.createIndex()
    reference = COCOeval(truth, truth.loadRes(annotations(1)), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()
    matches = [each["dtMatches"][0] for each in reference.evalImgs if each and each["aRng"] == [0, 1e10]]
    hits = np.count_nonzero(np.concatenate(matches))

    rotated = [tuple([turned(shape) for shape in side] for side in pair) for pair in pairs]
    for scores in scores_of("detect", pairs), scores_of("detect_rotated", rotated):
        assert [scores["ap@0.5:0.95"], scores["ap@0.5"]] == pytest.approx(reference.stats[:2], abs=1e-9)
        assert scores["f1@0.5"] == pytest.approx(2 * hits / len(annotations(0) + annotations(1)))


def test_average_precision_does_not_depend_on_the_order_of_tied_objects():
    pairs = [
        (true, [box(*s.coordinates, label=s.label) for s in said]) for true, said in random_detections(0)
    ]
    backwards = [(true[::-1], said[::-1]) for true, said in pairs[::-1]]
    first, second = scores_of("detect", pairs), scores_of("detect", backwards)
    assert [first[key] for key in ("ap@0.5", "f1@0.5")] == [second[key] for key in ("ap@0.5", "f1@0.5")]


def test_dota_average_precision_by_a_worked_example():
    true = [box(0, 0, 10, 10), box(1, 0, 11, 10), box(50, 50, 60, 60), box(80, 80, 90, 90)]
    said = [
        box(80, 80, 90, 90, score=0.95),  # difficult, so excused
        box(0, 0, 10, 10, score=0.9),  # a hit
        box(0, 0, 10, 11, score=0.8),  # its likest is taken: DOTA's false alarm, and COCO's hit
        box(50, 50, 60, 70, score=0.7),  # IoU 0.5 exactly: the same
        box(50, 50, 60, 60, score=0.6),
    ]
    scores = scores_of("detect_rotated", [([*map(turned, true)], [*map(turned, said)])], difficult=[(3,)])
    # Precision 1 up to recall 1/3, which is four of the 11 points, then 2/4 up to 2/3, which is three more.
    assert scores["dota_ap"] == pytest.approx((4 * 1 + 3 * 0.5) / 11)
    assert (scores["ap@0.5"], scores["precision@0.5"], scores["recall@0.5"]) == (1, 3 / 4, 1)


def test_a_wrong_class_misses_unless_either_side_names_none():
    for true, said, f1 in ("ship", "tank", 0), ("ship", "", 1), ("", "tank", 1):
        pairs = [([box(0, 0, 9, 9, label=true)], [box(0, 0, 9, 9, label=said)])]
        assert scores_of("detect", pairs)["f1@0.5"] == f1


def test_a_point_hits_within_a_fiftieth_of_the_diagonal():
    true, said = [box(10, 10), box(100, 100)], [box(19, 10), box(12, 10), box(111, 100)]
    scores = score(rows_of("detect_points", [(true, said)], size=(300, 400)), find_protocol(None))
    assert scores["set/detect_points"].scores["f1@2%"] == 2 * 1 / 5


def test_mask_metrics_equal_scikit_learn():
    from sklearn.metrics import f1_score, jaccard_score

    true, said = np.random.default_rng(0).integers(0, 4, (2, 5, 100, 100))
    said[:, :60] = true[:, :60]
    labelled = np.ones((100, 100), bool)
    labelled[50:70] = False

    def masks(values):
        return [mask_shape(str(value), values == value) for value in (1, 2, 3)]

    pairs = [(masks(a), masks(b)) for a, b in zip(true, said, strict=True)]
    ignored = [(mask_shape("", ~labelled),)] * 5
    true, said = true[:, labelled], said[:, labelled]
    scores = scores_of("segment_semantic", pairs, ignored=ignored)
    for name, average in ("miou", "macro"), ("oiou", "micro"):
        expected = jaccard_score(true.ravel(), said.ravel(), labels=[1, 2, 3], average=average)
        assert scores[name] == pytest.approx(expected)
    scores = scores_of("segment", pairs, ignored=ignored)
    assert scores["miou"] == pytest.approx(jaccard_score(true > 0, said > 0, average="samples"))
    assert scores["oiou"] == pytest.approx(jaccard_score(true > 0, said > 0, average="micro"))
    scores = scores_of("change_mask", pairs, ignored=ignored)
    assert scores["change_f1"] == pytest.approx(f1_score(true.ravel() > 0, said.ravel() > 0))


def test_the_masks_of_found_objects_are_scored_apart():
    full = np.ones((10, 10), bool)
    true = [mask_shape("ship", full), mask_shape("ship", full, (50, 50))]
    scores = scores_of("segment", [(true, [mask_shape("ship", np.tril(full))])])
    assert (scores["found"], scores["found_miou"], scores["miou"]) == (0.5, 0.55, 55 / 200)


def test_finding_nothing_rightly_differs_from_not_answering():
    scores = scores_of("segment", [([], "None."), ([], "<|mask|><|loc1|>")])
    assert (scores["miou"], scores["unparsed"]) == (0.5, 1)


def test_boxes_of_change_are_painted():
    scores = scores_of("change_boxes", [([box(0, 0, 10, 10)], [box(0, 0, 10, 6), box(0, 4, 20, 10)])])
    assert scores["change_iou"] == 100 / 160


def test_multiple_labels_equal_scikit_learn():
    from sklearn.metrics import precision_recall_fscore_support

    names = np.array(["Beaches, dunes, sands", "Pastures", "Transitional woodland, shrub", "Mixed forest"])
    true, said = np.random.default_rng(0).random((2, 40, 4)) < 0.5
    true[:, 0] |= ~true.any(1)
    pairs = [("; ".join(names[a]), ", ".join(names[b]).upper()) for a, b in zip(true, said, strict=True)]
    scores = scores_of("classify_multi", pairs, labels=[names[a].tolist() for a in true])
    expected = precision_recall_fscore_support(true, said, average="samples", zero_division=0)
    assert [scores[key] for key in ("precision", "recall", "f1")] == pytest.approx(expected[:3])


def test_token_recall_counts_commas_and_forgives_extra_labels():
    labels = ("Pastures", "Mixed forest", "Arable land")
    scores = scores_of("classify_multi", [("", "; ".join([*labels, "Urban fabric"]))], labels=[labels])
    assert (scores["token_recall_unspaced"], scores["token_recall"]) == (4 / 5, 6 / 7)
    assert (scores["recall"], scores["precision"]) == (1, 3 / 4)


def test_words_match_whatever_their_case_spacing_and_full_stops():
    pairs = [
        ("Sea Lake", " sealake."),
        ("1.5", "15"),
        ("no", "north"),
        ("river", ""),
        ("for\u00eat", "fore\u0302t"),
    ]
    scores = scores_of("classify", pairs)
    assert (scores["accuracy"], scores["unparsed"]) == (2 / 5, 1)


def test_counts_and_presence():
    scores = scores_of("count", [("3", "There are three."), ("1200", "1,200"), ("0", "5"), ("0", "Many")])
    assert (scores["accuracy"], scores["count_error"], scores["unparsed"]) == (0.5, 5 / 3, 1)
    scores = scores_of("presence", [("Yes.", "yes, two"), ("No.", "Yes."), ("No.", "North"), ("No.", "no")])
    assert (scores["accuracy"], scores["hallucination"], scores["unparsed"]) == (0.5, 1 / 3, 1)


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        *((text, "B") for text in ("B", " (b) ", "B. river", "River.", "The answer is B, not the others")),
        *((text, "B") for text in ("I would say B", "A river runs through the middle")),
        *((text, None) for text in ("", "E", "Maybe A or B", "a river or a forest")),
    ],
)
def test_the_chosen_option_is_found(answer, letter):
    for question in "Which?\nA. forest\nB. river\nGive the letter.", "Which?\nforest\nriver":
        assert words.read_choice(answer, words.read_options(question)) == letter


def test_rsvqa_by_both_protocols():
    pairs = [("yes", "Yes."), ("no", "no"), ("no", "yes"), ("urban", "urban")]
    pairs += [
        ("10", "1"),
        ("10", "11"),
        ("0", "1"),
        ("100", "between 10 and 100"),
        ("1001", "more than 1000"),
    ]
    types = ["presence"] * 3 + ["rural_urban"] + ["count"] * 5
    scores = scores_of("vqa", pairs, "rsvqa-lr", group=types)
    assert (scores["rsvqa_accuracy"], scores["rsvqa_overall"]) == (3 / 4, 6 / 9)
    assert scores["rsvqa_average"] == pytest.approx((2 / 3 + 1 + 3 / 5) / 3)
    assert "paper 0.9291, second-hand" in format_scores({"set/vqa": scores})
    scores = scores_of("vqa", [("10", "1"), ("120m2", "999m2")], "rsvqa-hr", group=["count", "area"])
    assert scores["rsvqa_overall"] == 1 / 2


def test_the_lenient_rule_leaves_to_a_judge_only_what_it_cannot_decide():
    pairs = [("no", "north"), ("yes", "certainly"), ("12", "twelve"), ("car", "auto"), ("car", "vehicle")]
    scores = scores_of("vqa", pairs, "sarlang", verdict=[None, True, True, True, None])
    assert (scores["lenient_accuracy"], scores["unjudged"], scores["accuracy"]) == (2 / 5, 1, 0)


def test_the_papers_figure_stands_beside_the_score_of_its_sensor():
    pairs, sensors = [("A", "A"), ("A", "B"), ("A", "A.")], ["fusion", "sar", "sar"]
    scores = scores_of("choose", pairs, "earthmind", modality=sensors)
    assert (scores["accuracy:fusion"], scores["accuracy:fusion_paper"]) == (1, 0.8194)
    assert (scores["accuracy:sar"], scores["accuracy:sar_paper_second_hand"]) == (0.5, 0.761)
    assert scores["strict_accuracy"] == 1 / 3
    assert not any("optical" in key for key in scores)


def random_captions():
    rng = np.random.default_rng(0)

    def sentence():
        return " ".join(rng.choice(["a", "ship", "is", "near", "the", "port"], rng.integers(3, 12)))

    return {key: [sentence() for _ in range(3)] for key in range(20)}, {
        key: [sentence()] for key in range(20)
    }


def caption_rows(references, answers):
    pairs = [("", f"{answer.capitalize()} .") for (answer,) in answers.values()]
    return rows_of("caption", pairs, references=list(references.values()))


def test_caption_metrics_equal_pycocoevalcap():
    from pycocoevalcap.bleu.bleu import Bleu
    from pycocoevalcap.cider.cider import Cider
    from pycocoevalcap.rouge.rouge import Rouge

    corpus = random_captions()
    scores = score(caption_rows(*corpus), find_protocol("sarlang"))["set/caption"].scores
    assert [scores[f"bleu{n}"] for n in (1, 2, 3, 4)] == pytest.approx(Bleu().compute_score(*corpus)[0])
    assert scores["rouge_l"] == pytest.approx(Rouge().compute_score(*corpus)[0])
    assert scores["cider"] == pytest.approx(Cider().compute_score(*corpus)[0])
    assert scores["raw_bleu1"] < scores["bleu1"]


@needs_java
def test_tokens_equal_those_of_the_stanford_tokenizer():
    from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

    texts = [
        "Two well-kept ships (one red) aren't moving; the port's 3.5 km pier holds 1,200 crates!",
        'A "T-shaped" road, 45% paved: it cannot flood... Woodland/shrub - mostly - lies [north] & east?',
        "It\u2019s a caf\u00e9 at 10:30 with the planes' 120m2 hangars .",
    ]
    expected = PTBTokenizer().tokenize({key: [{"caption": text}] for key, text in enumerate(texts)})
    assert [captions.tokenize(text) for text in texts] == [tokens for (tokens,) in expected.values()]


@needs_java
def test_meteor_is_one_for_the_reference_itself():
    assert captions.meteor(rows_of("caption", [("a ship in port", "A ship in port.")])) == 1


def test_meteor_is_left_out_without_java(monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    entries = score(rows_of("caption", [("a", "")]), find_protocol(None), meteor=True)
    assert "meteor" not in entries["set/caption"].scores
    assert "needs Java" in caplog.text


def test_intervals_agree_with_the_binomial_and_widen_when_answers_share_a_scene():
    pairs = [("a", "a")] * 280 + [("a", "b")] * 120
    apart = scores_of("vqa", pairs)
    margin = 1.96 * (0.7 * 0.3 / 400) ** 0.5
    assert [apart["accuracy_low"], apart["accuracy_high"]] == pytest.approx(
        [0.7 - margin, 0.7 + margin], abs=0.01
    )
    together = scores_of("vqa", pairs, id=[str(index // 10) for index in range(400)])
    assert together["accuracy_high"] - together["accuracy_low"] == pytest.approx(
        2 * margin * 10**0.5, rel=0.15
    )


def test_a_resample_scores_as_the_repeated_answers_would():
    from eov_jax.evaluate.detection import score_boxes

    counts = np.random.default_rng(0).integers(0, 3, 20)
    for scorer, rows in [
        (score_boxes, rows_of("detect", random_detections(1, 20))),
        (captions.score_captions, caption_rows(*random_captions())),
    ]:
        repeated = scorer(
            [row for row, count in zip(rows, counts, strict=True) for _ in range(count)]
        ).metrics
        for name, metric in scorer(rows).metrics.items():
            if name != "cider":  # whose word weights stay those of the whole set
                assert metric(counts[None] * 1.0) == pytest.approx(repeated[name](np.ones((1, counts.sum()))))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 2}, "upgrade eov_jax"),
        ({"answr": "a"}, "answr: unknown key"),
        ({"answer": {"objects": [{"kind": "box", "coordinates": [1, 2]}]}}, "a box has 4 coordinates"),
        ({"answer": {"objects": [{"kind": "box", "coordinates": [5, 5, 1, 1]}]}}, "x1 <= x2"),
        (
            {"truth": {"objects": [{"kind": "mask", "coordinates": [0, 0, 1, 1], "mask": ["1", "01"]}]}},
            "rows",
        ),
        (
            {
                "truth": {
                    "objects": [
                        {
                            "kind": "mask",
                            "coordinates": [0, 0, 1, 1],
                            "mask": {"size": [4, 4], "counts": "12"},
                        }
                    ]
                }
            },
            "do not fill",
        ),
    ],
)
def test_a_bad_prediction_is_named_by_line(tmp_path, change, cause):
    good = {"dataset": "set", "task": "count", "truth": 3, "answer": "3"}
    (tmp_path / "rows.jsonl").write_text(f"\ufeff{json.dumps(good)}\r\n\r\n{json.dumps(good | change)}\r\n")
    with pytest.raises(EovError, match=f"rows.jsonl:3: .*{cause}"):
        read_predictions(tmp_path / "rows.jsonl")
