import pytest
import torch
from torch.nn.functional import pad

from akv.system.kernels import Library, NativeLinear

SIZES = pytest.mark.parametrize(
    ("outputs", "inputs", "biased"), [(1, 1, True), (33, 17, True), (96, 576, False), (70, 3000, True)]
)


@SIZES
def test_every_batch_size_equals_the_plain_product(library, outputs, inputs, biased):
    generator = torch.Generator().manual_seed(0)
    # Values that bfloat16 holds exactly, so that every level is held to float32's accuracy.
    weight, x = (torch.randn(rows, inputs, generator=generator).bfloat16().double() for rows in (outputs, 130))
    bias = torch.randn(outputs, generator=generator).double() if biased else None
    linear, expected = NativeLinear(library, weight, bias), torch.nn.functional.linear(x, weight, bias).float()
    for rows in [*range(15), 25, 130]:
        torch.testing.assert_close(linear(x[:rows].float()), expected[:rows], atol=2e-5 * inputs**0.5, rtol=0)


@pytest.mark.parametrize("spread", [0, 3, 12])
def test_every_bit_of_every_weight_is_kept(library, spread):
    """However far a weight is below its row's largest, and whatever the row's own size."""
    generator = torch.Generator().manual_seed(spread)
    weight, within, between = torch.randn(3, 70, 300, generator=generator)
    weight = (weight * 2 ** (spread * within).clamp(-25, 25) * 2 ** (20 * between[:, :1]).clamp(-70, 70)).bfloat16()
    weight[5], weight[40, 100:120] = 0, 0
    assert torch.equal(NativeLinear(library, weight)(torch.eye(300)).T, weight.float())


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_faulty_weight_reaches_its_own_output_alone(library, fault):
    weight = torch.ones(32, 64)
    weight[3, 9] = fault
    y = NativeLinear(library, weight)(torch.ones(64))
    assert (y != 64).nonzero().tolist() == (~y.isfinite()).nonzero().tolist() == [[3]]


def test_the_dot_product_reads_a_fifth_less_memory(library):
    weight = torch.randn(64, 2048, generator=torch.Generator().manual_seed(0)).to(library.dtype)
    share = library.c.akv_packed_bytes(library.threads, weight.data_ptr(), *weight.shape, False) / weight.nbytes
    assert share < 0.77 if library.level.endswith("BF16") else share == 1


def on_a_grid(rows, inputs, top, generator):
    """Integers up to `top`, times a power of two for each group of 64. Every group reaches `top`, or is all zero."""
    levels = torch.randint(-top, top + 1, (rows, inputs), generator=generator).double()
    levels[:, ::64] = top * levels[:, ::64].sign().where(levels[:, ::64] != 0, 1)
    scales = 2.0 ** torch.randint(-3, 1, (rows, -(-inputs // 64)), generator=generator) / (top + 1)
    scales[2::5, 0] = 0
    return levels * scales.repeat_interleave(64, dim=1)[:, :inputs]


@SIZES
def test_int8_is_exact_on_numbers_that_it_can_hold(int8_library, outputs, inputs, biased):
    generator = torch.Generator().manual_seed(0)
    weight, x = on_a_grid(outputs, inputs, 127, generator), on_a_grid(130, inputs, 32767, generator)
    bias = torch.randn(outputs, generator=generator).double() if biased else None
    linear, expected = NativeLinear(int8_library, weight, bias), torch.nn.functional.linear(x, weight, bias).float()
    for rows in [*range(15), 25, 130]:
        torch.testing.assert_close(linear(x[:rows].float()), expected[:rows], atol=1e-6 * inputs**0.5, rtol=0)


def test_int8_rounds_each_weight_to_the_nearest_step_of_its_own_group(int8_library):
    weight = torch.randn(40, 150, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    weight[:, 70] *= 1024
    steps = pad(weight, (0, 42)).unflatten(1, (3, 64)).abs().amax(2).repeat_interleave(64, dim=1)[:, :150] / 127
    errors = (NativeLinear(int8_library, weight)(torch.eye(150)).T - weight).abs() / steps
    assert 0.45 < errors.max() < 0.501


def test_int8_sums_do_not_overflow_on_the_largest_levels(int8_library):
    torch.testing.assert_close(
        NativeLinear(int8_library, -torch.ones(1, 4096))(torch.ones(1, 4096)), torch.tensor([[-4096.0]])
    )


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_int8_does_not_round_a_fault_into_a_number(int8_library, fault):
    sound, faulty = torch.ones(2, 1, 100)
    faulty[0, 70] = fault
    assert not NativeLinear(int8_library, sound)(faulty).isfinite().any()
    assert not NativeLinear(int8_library, faulty)(sound).isfinite().any()


def test_an_unknown_quantization_is_refused():
    with pytest.raises(ValueError, match="int4"):
        Library(torch.bfloat16, threads=1, quantize="int4")
