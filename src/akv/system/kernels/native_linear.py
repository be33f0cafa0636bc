import torch
from torch.nn.functional import pad

from akv.system.kernels.library import CLinear, Library


class NativeLinear(torch.nn.Module):
    """Stands in for `torch.nn.Linear`, with the weights packed for the C++ kernel."""

    def __init__(self, library: Library, weight: torch.Tensor, bias: torch.Tensor | None = None) -> None:
        super().__init__()
        self._library = library
        weight = weight.detach().to(library.dtype).contiguous()
        form = (*weight.shape, library.quantize == "int8")
        self._panels = library.arena.take(library.c.akv_packed_bytes(*form))
        library.c.akv_pack(library.threads, weight.data_ptr(), *form, self._panels.data_ptr())
        self._bias = None if bias is None else pad(bias.detach().float(), (0, 2 * library.lanes))
        self.c = CLinear(self._panels.data_ptr(), None if self._bias is None else self._bias.data_ptr(), *form)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.reshape(-1, self.c.inputs).float().contiguous()
        y = torch.empty(len(rows), self.c.outputs)
        self._library.c.akv_linear(self._library.threads, self.c, rows.data_ptr(), len(rows), y.data_ptr())
        return y.to(x.dtype).view(*x.shape[:-1], self.c.outputs)
