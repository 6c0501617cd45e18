"""From a preset or a file, and the command line's changes to it, to a validated `TrainConfig`."""

import json
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from eov_jax.config import TrainConfig
from eov_jax.configs import PRESETS, preset
from eov_jax.data.tasks.names import check_tasks
from eov_jax.errors import EovError, explain


def load_config(
    name: str, assignments: Sequence[str] = (), data: Sequence[str] = (), validation: Sequence[str] = ()
) -> TrainConfig:
    """Each file in `data` becomes a source named by its stem; each assignment is `KEY=VALUE`."""
    values = _read(name)
    sources = values.setdefault("sources", {})
    for path in data:
        stem = Path(path).stem.replace(".", "_")
        names = (stem, *(f"{stem}_{number}" for number in range(2, len(sources) + 2)))
        sources[next(free for free in names if free not in sources)] = {"path": path}
    if not isinstance(own := values.get("validation", ()), str):  # which validation refuses by name
        values["validation"] = [*own, *validation]
    return _validated(name, values, assignments)


def with_changes(config: TrainConfig, assignments: Sequence[str]) -> TrainConfig:
    return _validated("as changed", config.model_dump(), assignments)


def _validated(name: str, values: dict[str, Any], assignments: Sequence[str]) -> TrainConfig:
    for assignment in assignments:
        _assign(values, assignment)
    try:
        config = TrainConfig.model_validate(values)
    except ValidationError as error:
        raise EovError(f"config {name}: {explain(error)}") from None
    check_tasks(config.questions.tasks)
    return config


def _read(name: str) -> dict[str, Any]:
    if name in PRESETS:
        return preset(name).to_dict()
    if not (name.endswith(".py") and Path(name).is_file()):
        raise EovError(
            f"{name} is neither a preset ({', '.join(PRESETS)}) nor a Python file with get_config()"
        )
    try:
        config = runpy.run_path(name)["get_config"]()
        return config if isinstance(config, dict) else config.to_dict()
    except Exception as error:  # the user's own code, so whatever it raises is theirs to mend
        raise EovError(f"config {name}: get_config() failed with {error!r}") from None


def _assign(values: dict[str, Any], assignment: str) -> None:
    key, equals, text = assignment.partition("=")
    if not equals:
        raise EovError(f"--set {assignment}: expected KEY=VALUE")
    *parents, last = key.strip().split(".")
    for parent in parents:
        if values.get(parent) is None:
            values[parent] = {}
        values = values[parent]
        if not isinstance(values, dict):
            raise EovError(f"--set {assignment}: {parent} has no keys")
    try:
        values[last] = None if text == "None" else json.loads(text)
    except json.JSONDecodeError:
        values[last] = text
