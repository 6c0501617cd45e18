"""`eov data build` and `eov data synthesize`: conversations from a record's facts."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from eov_jax.errors import EovError, explain

Data = Annotated[list[str], typer.Argument(metavar="DATA...", help="Files of records.")]
Out = Annotated[str, typer.Option(help="The JSON-lines file to write, on a local disk.")]


def build(
    data: Data,
    out: Out,
    task: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=RATE]", help="A task, and its questions a view. By default one of each."),
    ] = None,
    form: Annotated[
        Literal["records", "messages"],
        typer.Option("--format", help="Records to inspect, or pictures and chat text for another trainer."),
    ] = "records",
    flips: Annotated[bool, typer.Option("--flips", help="Mirror and turn the pictures.")] = False,
    window: Annotated[
        tuple[int, int] | None, typer.Option(metavar="MIN MAX", help="Cut windows with sides in this range.")
    ] = None,
    windows: Annotated[int, typer.Option(min=1, help="Windows of each image.")] = 1,
    max_masks: Annotated[int, typer.Option(min=1, help="The most masks in one answer.")] = 8,
    seed: Annotated[int, typer.Option(min=0)] = 0,
) -> None:
    """Write out the conversations that training derives from records."""
    from pydantic import ValidationError

    from eov_jax.config import QuestionConfig
    from eov_jax.data.tasks.build import build

    named = (entry.partition("=") for entries in task or () for entry in entries.split(","))
    fields: dict[str, object] = {
        "tasks": {name.strip(): rate or 1 for name, _, rate in named},
        "other_tasks": 0 if task else 1,
    }
    if window:
        sides: dict[str, object] = {"min_side": min(window), "max_side": max(window), "scan_sides": window}
        fields["windows"] = {**sides, "per_visit": windows}
    try:
        settings = QuestionConfig.model_validate({**fields, "flips": flips, "max_masks": max_masks})
    except ValidationError as error:
        raise EovError(explain(error)) from None
    counts = build(data, _output(out, data), settings, form, seed)
    print(f"{out}: {counts.total():,} conversations")
    for name, count in counts.most_common():
        print(f"{count:>10,}  {name}")


def synthesize(
    data: Data,
    out: Out,
    url: Annotated[str, typer.Option(help="The writer's endpoint, such as http://localhost:8000/v1.")],
    model: Annotated[str, typer.Option(help="The language model that writes.")],
    checker_url: Annotated[str | None, typer.Option(help="By default the writer's.")] = None,
    checker_model: Annotated[
        str | None, typer.Option(help="The vision-language model that checks; by default the writer.")
    ] = None,
    check: Annotated[
        bool, typer.Option(help="Check against the image, which is sent to the checker.")
    ] = True,
    key_variable: Annotated[
        str, typer.Option(help="The environment variable that holds the writer's key.")
    ] = "OPENAI_API_KEY",
    checker_key_variable: Annotated[
        str | None, typer.Option(help="The checker's. The writer's key goes to no other address.")
    ] = None,
    captions: Annotated[int, typer.Option(min=0, help="Captions to ask for, for each record.")] = 1,
    questions: Annotated[int, typer.Option(min=0, help="Reasoning questions, for each record.")] = 1,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Take only the first records of each file.")
    ] = None,
    budget: Annotated[
        int, typer.Option(min=0, help="The most requests of this run, retries included.")
    ] = 1000,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Requests at once.")] = 4,
    retries: Annotated[int, typer.Option(min=0, max=20, help="Further attempts at a failed request.")] = 4,
    timeout: Annotated[float, typer.Option(min=0.01, help="Seconds to wait for a reply.")] = 120,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 256,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count the requests and send none.")] = False,
) -> None:
    """Have a language model write captions and questions from records' facts. Run it again to resume."""
    from functools import partial

    from eov_jax.data.endpoint import Budget, Endpoint
    from eov_jax.data.synthesis.author import UNFINISHED
    from eov_jax.data.synthesis.run import Synthesis

    requests = Budget(budget)
    endpoint = partial(Endpoint, concurrency=concurrency, retries=retries, timeout=timeout, budget=requests)
    writer = endpoint(url, model, key_variable=key_variable)
    checker_key = checker_key_variable or (key_variable if checker_url in (None, url) else None)
    checker = (
        endpoint(checker_url or url, checker_model or model, key_variable=checker_key) if check else None
    )
    synthesis = Synthesis(data, _output(out, data), writer, checker, captions, questions, limit, max_tokens)
    if dry_run:
        needed, prompt = synthesis.dry_run()
        print(f"At most {needed:,} requests, retries aside; the budget is {budget:,}.")
        print(f"The first prompt:\n\n{prompt}")
        return
    counts = synthesis.run()
    kept, unfinished = counts.pop("kept", 0), counts.pop(UNFINISHED, 0)
    print(f"{out}: {kept:,} model-written texts, after {requests.spent:,} requests in this run")
    print(f"{synthesis.rejects}: {counts.total():,} rejected")
    for rule, count in counts.most_common():
        print(f"{count:>10,}  {rule}")
    if unfinished:
        cause = writer.halted or (checker and checker.halted) or "requests failed"
        raise EovError(f"{unfinished:,} texts are unfinished: {cause}. Run the command again to resume")
    if not kept:
        raise EovError(f"nothing was kept: {synthesis.rejects} has the reasons")


def _output(out: str, data: list[str]) -> Path:
    if "://" in out:
        raise EovError(f"--out must be on a local disk, not {out}; `eov data pack` writes to object storage")
    if Path(out).resolve() in (Path(path).resolve() for path in data):
        raise EovError(f"{out} is an input, and would be overwritten: choose another --out")
    return Path(out)
