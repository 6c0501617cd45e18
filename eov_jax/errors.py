"""The error that a user can act on."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class EovError(Exception):
    """Bad input or a bad setting. The message names the thing and the cause; the CLI prints it alone."""


def explain(error: "ValidationError") -> str:
    """Pydantic's findings on one line, each led by the key that it concerns."""
    findings = []
    for finding in error.errors():
        key = ".".join(str(step) for step in finding["loc"])
        unknown = finding["type"] in ("extra_forbidden", "unexpected_keyword_argument")
        cause = "unknown key" if unknown else finding["msg"].removeprefix("Value error, ")
        findings.append(f"{key}: {cause}" if key else cause)
    return "; ".join(findings)


def check_version(what: str, found: int, supported: int) -> None:
    """Refuses a stored format that a later release wrote."""
    if found > supported:
        raise EovError(
            f"{what} has format version {found}, but this release reads up to {supported}: upgrade eov_jax"
        )
