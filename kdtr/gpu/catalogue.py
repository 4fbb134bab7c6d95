"""Every kernel, so that all can be compiled where there is no GPU to call them on."""

from kdtr.gpu import attention
from kdtr.gpu.kernel import Kernel
from kdtr.gpu.runtime import Card
from kdtr.gpu.tree_accept import KERNEL as TREE_ACCEPT
from kdtr.gpu.tree_build import KERNEL as TREE_BUILD


def kernels(card: Card) -> list[Kernel]:
    return [TREE_BUILD, TREE_ACCEPT, *attention.kernels(card)]
