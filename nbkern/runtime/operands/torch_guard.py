"""Refuses PyTorch's own work on a GPU while `nbkern.capture` records."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_WITHOUT_KERNELS = ("aten::empty", "aten::new_empty", "aten::_unsafe_view", "nbkern::")


class RefusingKernels(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.name().startswith(_WITHOUT_KERNELS) or not any(map(_is_on_gpu, tree_leaves((args, kwargs)))):
            return func(*args, **kwargs)
        if func.is_view:  # or it may be, as `reshape` and `to` are in inference mode
            views = func(*args, **kwargs)
            if len({it.untyped_storage().data_ptr() for it in (args[0], *tree_leaves(views))}) == 1:
                return views
        raise ValueError(
            f"The captured function runs PyTorch's {func.name()}, which no replay would repeat; "
            "use nbkern's operations and views alone, or capture the step with torch.cuda.graph."
        )


def _is_on_gpu(argument: Any) -> bool:
    place = argument.device if isinstance(argument, torch.Tensor) else argument
    return isinstance(place, torch.device) and place.type == "cuda"
