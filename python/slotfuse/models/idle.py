"""Parameters that a loss does not depend on."""

from collections.abc import Iterable

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel


def with_idle_parameters(loss: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """`loss`, which under DistributedDataParallel also gives `parameters` a gradient of zeros.

    DDP waits until the backward pass has reached every parameter. Elsewhere they keep a gradient
    of None, which spares them weight decay.
    """
    if DistributedDataParallel._active_ddp_module is None:
        return loss
    # The sum of no entries is zero whatever the parameter holds.
    return sum((parameter.flatten()[:0].sum().to(loss.dtype) for parameter in parameters), loss)
