"""The names of the tasks: 25 subtasks in nine categories, and `vqa` for given text that names none."""

from collections.abc import Iterable

from eov_jax.errors import EovError

CATEGORIES = {
    "classification": ("classify", "classify_multi", "classify_region"),
    "captioning": ("caption", "caption_detailed", "caption_region"),
    "question answering": ("presence", "count", "compare", "choose"),
    "detection": ("detect", "detect_rotated", "detect_points"),
    "grounding": ("ground", "ground_rotated", "caption_grounded"),
    "segmentation": ("segment", "segment_semantic"),
    "change": ("change_caption", "change_boxes", "change_mask"),
    "reasoning": ("relation", "reason"),
    "video": ("video_classify", "video_caption"),
}
TASKS = (*(task for tasks in CATEGORIES.values() for task in tasks), "vqa")


def check_tasks(names: Iterable[str]) -> None:
    for name in names:
        if name not in TASKS:
            raise EovError(f"unknown task {name!r}; the tasks are {', '.join(TASKS)}")
