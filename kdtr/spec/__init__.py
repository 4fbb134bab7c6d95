"""Each op's arguments, outputs, axes, types, limits and rules, stated once.

The references, the launchers and the checker all validate a call and find its outputs' shapes from
here. Only numpy and its extra types are needed.
"""

from kdtr.spec.call import Call, HostCall
from kdtr.spec.op import Field, Limit, OpSpec, Role

__all__ = ["Call", "Field", "HostCall", "Limit", "OpSpec", "Role"]
