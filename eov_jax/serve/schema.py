"""OpenAI's chat requests and errors, and what this server adds to them."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, ValidationError
from starlette.responses import JSONResponse

from eov_jax.config import Sensor, Settings
from eov_jax.errors import EovError, explain
from eov_jax.sensors.media import Units

MOST_MESSAGES = 256
MOST_COMMAS = 100_000  # in a body: a bound on its JSON values that is known before they are parsed

Short = Annotated[str, Field(min_length=1, max_length=256)]
Body = TypeVar("Body", bound=BaseModel)


class Refusal(EovError):
    """An error with its own HTTP status. Any other `EovError` is a 400."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Upload(Settings):
    """A file as a data URL, and what `eov ask`'s options would say of it."""

    url: str = Field(validation_alias=AliasChoices("url", "file_data"))
    filename: Short | None = None  # for messages, and for the band or date that a name gives; never opened
    detail: str | None = None  # OpenAI's; the model's own picture size decides
    sensor: Sensor | None = None
    date: Short | None = None
    bands: Annotated[str, Field(max_length=4096)] | None = None
    units: Units | None = None
    scale: float | None = None
    offset: float | None = None
    seconds: float | None = None


class TextPart(Settings):
    type: Literal["text"]
    text: str


class FilePart(Settings):
    type: Literal["image_url", "video_url", "file"]
    upload: Upload = Field(validation_alias=AliasChoices("image_url", "video_url", "file"))


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value or []


class ChatMessage(BaseModel):
    """Other keys are let through, so that an answer can be sent back as it came."""

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[
        list[Annotated[TextPart | FilePart, Field(discriminator="type")]], BeforeValidator(_as_parts)
    ]


class StreamOptions(BaseModel):
    include_usage: bool = False


class ChatRequest(Settings):
    model_config = ConfigDict(extra="allow")

    messages: list[ChatMessage] = Field(min_length=1, max_length=MOST_MESSAGES)
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    seed: int | None = None
    stop: Annotated[tuple[Short, ...], Field(max_length=4), BeforeValidator(_as_list)] = ()
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    geojson: bool = False

    def check_supported(self) -> None:
        """Refuses a parameter that asks for something which this server would otherwise leave undone."""
        for key, value in (self.model_extra or {}).items():
            if value and key not in _WITHOUT_EFFECT and value != _DEFAULTS.get(key):
                raise EovError(f"{key}: this parameter is not supported")


_WITHOUT_EFFECT = (
    *("model", "user", "metadata", "store", "service_tier"),
    *("safety_identifier", "prompt_cache_key", "parallel_tool_calls"),
)
_DEFAULTS = {"n": 1, "response_format": {"type": "text"}, "modalities": ["text"], "tool_choice": "none"}


class PreviewRequest(Settings):
    files: list[Upload] = Field(min_length=1)


def parse_body(kind: type[Body], body: bytes) -> Body:
    if body.count(b",") > MOST_COMMAS:
        raise Refusal(413, f"a request holds at most {MOST_COMMAS:,} values")
    try:
        return kind.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        raise EovError(explain(error)) from None


def error_body(status: int, message: str) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    code = "invalid_api_key" if status == 401 else None
    return {"error": {"message": message[:1000], "type": kind, "param": None, "code": code}}


def error_response(error: EovError) -> JSONResponse:
    status = error.status if isinstance(error, Refusal) else 400
    headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}.get(status)
    return JSONResponse(error_body(status, str(error)), status, headers)
