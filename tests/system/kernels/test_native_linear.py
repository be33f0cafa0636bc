import pytest
import torch

from akv.system.kernels import NativeLinear


@pytest.mark.parametrize(
    ("outputs", "inputs", "biased"), [(1, 1, True), (33, 17, True), (96, 576, False), (70, 3000, True)]
)
def test_every_batch_size_equals_the_plain_product(library, outputs, inputs, biased):
    generator = torch.Generator().manual_seed(0)
    # Values that bfloat16 holds exactly, so that every level is held to float32's accuracy.
    weight, x = (torch.randn(rows, inputs, generator=generator).bfloat16().double() for rows in (outputs, 130))
    bias = torch.randn(outputs, generator=generator).double() if biased else None
    linear, expected = NativeLinear(library, weight, bias), torch.nn.functional.linear(x, weight, bias).float()
    for rows in [*range(15), 25, 130]:
        torch.testing.assert_close(linear(x[:rows].float()), expected[:rows], atol=2e-5 * inputs**0.5, rtol=0)
