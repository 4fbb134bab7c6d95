"""The recurrent layers of hybrid models: a short causal convolution and a gated delta rule."""

from dataclasses import replace

import ml_dtypes
import numpy as np

from kdtr.errors import InputError
from kdtr.spec.call import Call, finite_scale
from kdtr.spec.op import HALF_TYPES, Field, Limit, OpSpec, Role
from kdtr.spec.tree import ACCEPTED_PATH, ANY_NODES, COMMIT_LEN, NODE_COUNT, NUM_NODES

MAX_TAPS = 4
NORM_EPSILON = 1e-6  # added to the sum of squares of a query or a key

STATE_SLOTS = Field("state_slots", np.int32, "B", indexes="slots")
_TREES = STATE_SLOTS, Field("parents", np.int32, "B N"), NUM_NODES
_PATHS = ACCEPTED_PATH, COMMIT_LEN

_X = Field("x", np.float32, "B N C", other_types=HALF_TYPES, strided=True)
_CONV_STATE = _X.alike("conv_state", "slots C history")

_V = Field("v", np.float32, "B N HV CV", other_types=HALF_TYPES, strided=True)
_K = _V.alike("k", "B N H CK")
_GATES = Field("g", np.float32, "B N HV"), Field("beta", np.float32, "B N HV")
_CHANNEL_G = Field("channel_g", np.float32, "B N HV CK", optional=True)
_NARROW = (ml_dtypes.bfloat16,)
_STATE = Field(
    "state", np.float32, "slots HV CV CK", other_types=_NARROW, optional_types=_NARROW, strided=True
)

_LIMITS = {
    "N": ANY_NODES,
    "num_nodes": NODE_COUNT,
    "commit_len": NODE_COUNT,
    "layers": Limit(1, meaning="the number of"),
}
_CONV_LIMITS = _LIMITS | {
    "C": Limit(1, meaning="the channel count"),
    "T": Limit(2, MAX_TAPS, meaning="the tap count"),
    "history": Limit(1, MAX_TAPS - 1, meaning="the length of conv_state's"),
}
_DELTA_LIMITS = _LIMITS | {
    "H": Limit(1, meaning="the key head count"),
    "HV": Limit(1, meaning="the value head count"),
    "CK": Limit(1, gpu=(1, 512), meaning="the key size"),
    "CV": Limit(1, meaning="the value size"),
}


def _layered(field: Field) -> Field:
    return replace(field, axes=f"layers {field.axes}", layered=True)


def _output(like: Field) -> Field:
    return like.alike("output", like.axes, role=Role.APPROXIMATE, length="num_nodes", strided=False)


def _whole_groups(call: Call) -> None:
    heads, key_heads = call.sizes["HV"], call.sizes["H"]
    if heads % key_heads:
        raise InputError(f"v has {heads} heads, which is not a multiple of k's {key_heads}")


VERIFY_CONV = OpSpec(
    "verify_conv",
    inputs=(
        _X,
        _X.alike("weight", "C T", strided=False),
        _CONV_STATE,
        *_TREES,
        _X.alike("bias", "C", optional=True, strided=False),
    ),
    outputs=(_output(_X),),
    limits=_CONV_LIMITS,
    derived={"history": lambda sizes: sizes["T"] - 1},
)

VERIFY_DELTA_RULE = OpSpec(
    "verify_delta_rule",
    inputs=(
        _V.alike("q", _K.axes),
        _K,
        _V,
        *_GATES,
        _STATE,
        *_TREES,
        Field("scale", np.float32),
        _CHANNEL_G,
    ),
    outputs=(_output(_V),),
    limits=_DELTA_LIMITS,
    rules=(_whole_groups, finite_scale),
)

COMMIT_CONV = OpSpec(
    "commit_conv",
    inputs=(_layered(_CONV_STATE), STATE_SLOTS, _layered(_X), *_PATHS),
    outputs=(replace(_layered(_CONV_STATE), role=Role.BYTES),),
    limits=_CONV_LIMITS,
)

COMMIT_DELTA_RULE = OpSpec(
    "commit_delta_rule",
    inputs=(
        _layered(_STATE),
        STATE_SLOTS,
        *map(_layered, (_K, _V, *_GATES)),
        *_PATHS,
        _layered(_CHANNEL_G),
    ),
    outputs=(_layered(_STATE.alike("state", _STATE.axes, role=Role.APPROXIMATE)),),
    limits=_DELTA_LIMITS,
    rules=(_whole_groups,),
)
