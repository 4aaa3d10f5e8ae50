"""What a request asks of the engine. What the engine cannot do is refused by name, never left out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec import Meta

from kvmesh.errors import BadRequest
from kvmesh_worker.engine import Request
from kvmesh_worker.pipe.protocol import Features, Sampling

# llama-server's.
TEMPERATURE, TOP_K = 0.8, 40
# The base protocol's floor.
_COLDEST = 0.01
# Each is looked for in the whole vocabulary, and after every token.
_MOST_STOPS, _LONGEST_STOP = 64, 1024
# What the protocol cannot express, each with the values that ask for nothing. So does any that is 0, false or empty.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tools", "functions", "grammar", "json_schema", "logit_bias", "lora", "echo", "suffix"), ()),
    **dict.fromkeys(("logprobs", "top_logprobs", "n_probs", "presence_penalty", "frequency_penalty", "mirostat"), ()),
    **dict.fromkeys(("dry_multiplier", "xtc_probability", "dynatemp_range", "n_indent"), ()),
    **dict.fromkeys(("repeat_penalty", "repetition_penalty", "typical_p", "best_of"), (1,)),
    **dict.fromkeys(("top_n_sigma", "thinking_budget_tokens", "t_max_predict_ms"), (-1,)),
    "tool_choice": ("auto", "none"),
    "response_format": ({"type": "text"},),
}


class _StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


_Limit = Annotated[float, Meta(ge=-1)] | None
_Share = Annotated[float, Meta(ge=0, le=1)] | None


class _Fields(msgspec.Struct):
    n_predict: _Limit = None
    max_completion_tokens: _Limit = None
    max_tokens: _Limit = None
    temperature: Annotated[float, Meta(le=1e6)] | None = None
    top_k: float | None = None
    top_p: _Share = None
    min_p: _Share = None
    seed: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    stream_options: _StreamOptions | None = None


@dataclass(frozen=True)
class Settings:
    sampling: Sampling
    # Tokens to generate, if the request sets a limit.
    most: int | None
    stops: tuple[str, ...]
    ignores_endings: bool
    streams_usage: bool


def lacking(param: str, feature: str = "") -> BadRequest:
    return BadRequest(f"this engine does not support {feature or f'`{param}`'}", param=param)


def convert[T](fields: Mapping[str, object], shape: type[T]) -> T:
    names = (field.name for field in msgspec.structs.fields(shape))  # type: ignore[arg-type]
    try:
        return msgspec.json.decode(msgspec.json.encode({n: fields[n] for n in names if n in fields}), type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadRequest(str(error).replace("`$.", "`")) from None


def _check_neutral(request: Request) -> None:
    unused = {"tools"} if bytes(request.fields.get("tool_choice", b"")) == b'"none"' else set()
    for name in sorted(request.fields.keys() & _NEUTRAL.keys() - unused):
        try:
            value = msgspec.json.decode(request.fields[name])
        except msgspec.DecodeError, UnicodeDecodeError, RecursionError:
            raise lacking(name) from None
        if value and value not in _NEUTRAL[name]:
            raise lacking(name)


def _sampling(fields: _Fields, features: Features, vocabulary: int) -> Sampling:
    temperature = TEMPERATURE if fields.temperature is None else fields.temperature
    top_k = TOP_K if fields.top_k is None else int(fields.top_k)
    # Then the other settings change nothing.
    if temperature < 1e-6 or top_k == 1 or fields.top_p == 0:
        return Sampling(0 if "greedy" in features.sampling else _COLDEST, 1)
    further: dict[str, float] = {}
    if fields.top_p is not None and fields.top_p < 1:
        further["top_p"] = fields.top_p
    if fields.min_p:
        further["min_p"] = fields.min_p
    if fields.seed is not None and fields.seed >= 0:
        further["seed"] = fields.seed % (1 << 32)
    for name in further:
        if name not in features.sampling:
            raise lacking(name)
    unlimited = 0 if "greedy" in features.sampling else vocabulary
    return Sampling(temperature, top_k if 0 < top_k < vocabulary else unlimited, further)


def read(request: Request, features: Features, vocabulary: int) -> Settings:
    _check_neutral(request)
    fields = convert(request.fields, _Fields)
    limits = (fields.n_predict, fields.max_completion_tokens, fields.max_tokens)
    most = next((int(limit) for limit in limits if limit is not None), -1)
    stops = [fields.stop] if isinstance(fields.stop, str) else fields.stop or []
    if len(stops) > _MOST_STOPS or any(len(stop) > _LONGEST_STOP for stop in stops):
        raise lacking("stop", f"more than {_MOST_STOPS} stop strings, or one of over {_LONGEST_STOP} characters")
    return Settings(
        sampling=_sampling(fields, features, vocabulary),
        most=None if most < 0 else most,
        stops=tuple(filter(None, stops)),
        ignores_endings=bool(fields.ignore_eos),
        streams_usage=bool(fields.stream_options and fields.stream_options.include_usage),
    )
