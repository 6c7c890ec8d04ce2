"""A module, and the passage of flat weights into and out of it."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fedloom.errors import FedloomError
from fedloom.weights import Weights


class Network:
    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.parameters = {name: tensor for name, tensor in module.named_parameters() if tensor.requires_grad}
        if not self.parameters:
            raise FedloomError("The model has no trainable parameter.")
        if any(not tensor.is_floating_point() for tensor in self.parameters.values()):
            raise FedloomError("The model has complex parameters. Keep real and imaginary parts as real tensors.")
        stored = module.state_dict(keep_vars=True)
        buffers = dict(module.named_buffers())
        shared = {name: tensor for name, tensor in buffers.items() if name in stored}
        self.buffer_names = [name for name, tensor in shared.items() if tensor.is_floating_point()]
        self.counter_names = [name for name, tensor in shared.items() if not tensor.is_floating_point()]
        # These belong to no state, so one client's must not reach the next.
        self._scratch = {name: tensor.clone() for name, tensor in buffers.items() if name not in stored}
        self.size = sum(tensor.numel() for tensor in self.parameters.values())
        self.device = next(iter(self.parameters.values())).device

    def split(self, flat: Tensor, on_device: bool = True) -> dict[str, Tensor]:
        """Views of flat parameters, or of a stack of them, by name and in each parameter's shape."""
        if flat.shape[-1:] != (self.size,):
            raise FedloomError(f"A vector of shape {list(flat.shape)} is not this model's {self.size} parameters.")
        return _views(flat.to(self.device) if on_device else flat, self.parameters)

    def split_buffers(self, weights: Weights) -> dict[str, Tensor]:
        floats, integers = self._buffers(self.buffer_names), self._buffers(self.counter_names)
        views = _views(weights.buffers, floats) | _views(weights.counters, integers)
        return {name: views[name].to(like) for name, like in (floats | integers).items()}

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        torch._foreach_copy_(list(self.parameters.values()), list(self.split(weights.parameters).values()))
        for name, value in (self.split_buffers(weights) | self._scratch).items():
            if (buffer := self.module.get_buffer(name)).shape == value.shape:
                buffer.copy_(value)

    def release(self) -> None:
        """Frees the parameters' memory. Their values are lost until `allocate` and `load`."""
        for tensor in self.parameters.values():
            tensor.data = tensor.new_zeros(()).expand(tensor.shape)

    def allocate(self) -> Network:
        for tensor in self.parameters.values():
            tensor.data = tensor.new_empty(tensor.shape) if 0 in tensor.stride() else tensor.data
        return self

    def read(self) -> Weights:
        return Weights(
            join(list(self.parameters.values()), torch.float32),
            join(list(self._buffers(self.buffer_names).values()), torch.float32),
            join(list(self._buffers(self.counter_names).values()), torch.int64),
        )

    def _buffers(self, names: list[str]) -> dict[str, Tensor]:
        # Looked up each time, since a forward pass may assign a new tensor to the name.
        return {name: self.module.get_buffer(name) for name in names}


@torch.no_grad()
def join(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """A flat copy on the CPU, where all messages live."""
    if not tensors:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.cat([tensor.reshape(-1).to(dtype) for tensor in tensors]).cpu()


def _views(flat: Tensor, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    pieces = flat.split([tensor.numel() for tensor in like.values()], dim=-1) if like else ()
    return {
        name: piece.view((*flat.shape[:-1], *tensor.shape))
        for (name, tensor), piece in zip(like.items(), pieces, strict=True)
    }
