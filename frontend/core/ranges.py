"""The values that a sampling or stop setting may take, in any dialect and in a model's generation config."""

from typing import Annotated, TypeAlias

from msgspec import Meta

MAX_N = 128
MAX_BIASES = 4096
MAX_STOPS = 256
MAX_STOP_CHARS = 1024

BAN = 1e9
"""Subtracted from a logit to ban its token. It is finite, so that a grammar can still force that token."""

StopString: TypeAlias = Annotated[str, Meta(max_length=MAX_STOP_CHARS)]
StopStrings: TypeAlias = Annotated[list[StopString], Meta(max_length=MAX_STOPS)]
Count: TypeAlias = Annotated[int, Meta(ge=0)]
Seed: TypeAlias = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Temperature: TypeAlias = Annotated[float, Meta(ge=0, le=100)]
TopK: TypeAlias = Annotated[int, Meta(ge=-1, description="0 and -1 keep every token.")]
Share: TypeAlias = Annotated[float, Meta(ge=0, le=1)]
Penalty: TypeAlias = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty: TypeAlias = Annotated[float, Meta(ge=0.01, le=100)]
Bias: TypeAlias = Annotated[float, Meta(ge=-100, le=100)]
CacheSalt: TypeAlias = Annotated[str, Meta(max_length=1024, description="Only equal salts share cached prefixes.")]
Priority: TypeAlias = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1, description="Lower is served sooner.")]
ParseSpecial: TypeAlias = Annotated[bool, Meta(description="Lets the text of messages spell control tokens.")]
