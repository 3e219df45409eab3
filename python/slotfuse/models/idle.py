"""Parameters that a loss does not depend on."""

from collections.abc import Iterable

from torch import Tensor
from torch import distributed as dist


def with_idle_parameters(loss: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    """`loss`, which in a distributed run also gives `parameters` a gradient of zeros.

    DistributedDataParallel waits until the backward pass has reached every parameter. In a single
    process they keep a gradient of None, which spares them weight decay.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return loss
    local = [parameter for parameter in parameters if not hasattr(parameter, "device_mesh")]
    # The sum of no entries is zero whatever the parameter holds.
    return sum((parameter.flatten()[:0].sum().to(loss.dtype) for parameter in local), loss)
