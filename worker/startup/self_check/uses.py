"""The distinct ways in which a model calls the operations. Each is checked, and each that has tilings is tuned."""

from typing import TypeAlias

from msgspec import Struct

from ...ops import AttentionShape
from ...ops.cuda.matrix_spec import MatrixSpec
from ...ops.experts import Activation, Routing
from ...ops.gated_delta import DeltaShape
from ...ops.latent import LatentShape
from ...ops.lora import LoraShape


class _Use(Struct, frozen=True, tag=True):
    operation: str  # the name of its check: that of a method of `Ops`, or of one of torch's products


class NormUse(_Use, frozen=True):
    width: int
    weight_shape: tuple[int, ...]
    weight_type: str


class ActivationUse(_Use, frozen=True):
    width: int  # of the gates and the ups together
    activation: Activation


class GateUse(_Use, frozen=True):
    width: int
    gates: int  # in a row: `width`, or 1


class SoftCapUse(_Use, frozen=True):
    width: int
    cap: float


class AttentionUse(_Use, frozen=True):
    shape: AttentionShape
    width: int  # of `qkv`
    rotary_size: int
    scale: float | None = None
    sinks: bool = False
    last_keys: bool = False  # whether its `AttentionMetadata` has these
    rotary_rows: bool = False  # likewise


class LatentUse(_Use, frozen=True):
    shape: LatentShape


class DeltaUse(_Use, frozen=True):
    shape: DeltaShape
    fla_version: str | None = None  # in the check of its chunked form, so that another version is checked again


class LinearUse(_Use, frozen=True):
    matrix: MatrixSpec


class LoraUse(_Use, frozen=True):
    shape: LoraShape


class RouterUse(_Use, frozen=True):
    matrix: MatrixSpec
    weight_type: str
    routing: Routing  # without its tensors


class ExpertsUse(_Use, frozen=True):
    gate_up: MatrixSpec
    down: MatrixSpec
    activation: Activation
    held: int
    top_k: int


Use: TypeAlias = (
    NormUse
    | ActivationUse
    | GateUse
    | SoftCapUse
    | AttentionUse
    | LatentUse
    | DeltaUse
    | LinearUse
    | LoraUse
    | RouterUse
    | ExpertsUse
)
