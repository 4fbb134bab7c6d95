"""What another package needs to add an op to kdtr. See docs/plugins.md."""

from kdtr.fixtures.crossing import Crossing
from kdtr.fixtures.mutant import Mutant
from kdtr.fixtures.op import Case, Golden, Illegal, Op, Unusual, keywords
from kdtr.fixtures.rng import Rng
from kdtr.fixtures.verdict import Grade, Verdict
from kdtr.spec import Field, Limit, OpSpec, Role
from kdtr.spec.masks import mask_words, pack_mask

__all__ = [
    "Case",
    "Crossing",
    "Field",
    "Golden",
    "Grade",
    "Illegal",
    "Limit",
    "Mutant",
    "Op",
    "OpSpec",
    "Rng",
    "Role",
    "Unusual",
    "Verdict",
    "keywords",
    "mask_words",
    "pack_mask",
]
