"""Bad arguments raise a message that names the cause, on real and fake tensors alike."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

from dilconv import functional

ops = torch.ops.dilconv
INT8 = torch.int8


def t(*shape, dtype=torch.float32, **more):
    return torch.ones(shape, dtype=dtype, **more)


def x():
    return t(1, 4, 5, 5)


def w():
    return t(6, 4, 3, 3)


def y():
    return t(1, 6, 3, 3)


def conv(*args, **kwargs):
    return functional.conv2d(*(args or (x(), w())), **kwargs)


def transposed(**kwargs):
    return functional.conv_transpose2d(y(), w(), **kwargs)


def fused(*args, **kwargs):
    return functional.conv_bias_activation(*(args or (x(), w())), **kwargs)


def int8(**kwargs):
    return fused(x().to(INT8), w().to(INT8), **kwargs)


def geometry(stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1, rule="explicit"):
    return stride, padding, dilation, groups, rule


def raw_fused(input, weight, activation="relu", vect_c=False, keep=False):
    finish = activation, 0.0, 1.0, 1.0, vect_c, keep
    return ops.conv_bias_activation(input, weight, *[None] * 4, *geometry(), *finish)


ORDER = 0, 1, 2, 3
BAD_CALLS = [
    (lambda: conv(t(5, 5), w()), r"input must have 4 axes .* \(5, 5\)"),
    (lambda: conv(t(1, 1, 4, 5, 5), w()), "input must have 4 axes"),
    (lambda: conv(x(), t(6, 4, 3)), "weight must have 4 axes"),
    (lambda: conv(t(1, 3, 5, 5), w()), r"\(1, 3, 5, 5\) must have 4 channels"),
    (lambda: conv(x(), t(6, 1, 3, 3), groups=4), "multiple of groups=4"),
    (lambda: conv(x(), t(0, 4, 3, 3)), "positive multiple"),
    (lambda: conv(x(), t(6, 4, 0, 3)), "kernel size must be at least 1"),
    (lambda: conv(t(1, 4, 0, 5), w(), padding=2), "empty only in its batch or channels"),
    (lambda: conv(groups=0), "groups must be at least 1, got 0"),
    (lambda: conv(stride=0), r"stride must be at least 1, got \(0, 0\)"),
    (lambda: conv(stride=(1, -1)), "stride must be at least 1"),
    (lambda: conv(dilation=0), "dilation must be at least 1"),
    (lambda: conv(dilation=-2), "dilation must be at least 1"),
    (lambda: conv(padding=-1), "padding must be at least 0"),
    (lambda: conv(padding=[(0, -1), (0, 0)]), "padding must be at least 0"),
    (lambda: conv(padding="full"), "padding must be .* got 'full'"),
    (lambda: conv(padding=[1, 1, 1, 1]), "padding needs one entry"),
    (lambda: conv(padding=[(1, 1, 1), (1, 1)]), r"\(lo, hi\) per axis"),
    (lambda: conv(stride=(1, 1, 1)), "stride needs one value"),
    (lambda: conv(dilation=[]), "dilation needs one value"),
    (lambda: conv(dilation=3), r"spans \(7, 7\).* padded input size \(5, 5\)"),
    (lambda: conv(x(), w(), t(5)), r"bias must have shape \(6,\), got \(5,\)"),
    (lambda: conv(x(), w(), t(6, 1)), "bias must have shape"),
    (lambda: conv(x(), w().double()), "weight has dtype float64, but must be float32"),
    (lambda: conv(x(), w(), t(6).half()), "bias has dtype float16"),
    (lambda: conv(x(), w().to("meta")), "weight is on device meta"),
    (lambda: conv(padding=2**62), "padding would overflow"),
    (lambda: conv(padding=2**47), "padded input size would overflow"),
    (lambda: conv(padding=2**30), "element count would overflow"),
    (lambda: conv(dilation=2**62, padding="same"), "span .* would overflow"),
    (lambda: conv(t(1, 4, 1, 1).expand(1, 4, 2**50, 5), w()), "input size would overflow"),
    (lambda: transposed(stride=2**62), "output size would overflow"),
    (lambda: transposed(output_padding=1), "smaller than either stride"),
    (lambda: transposed(output_padding=-1), "output_padding must be at least 0"),
    (lambda: transposed(padding=3), "leaves output size"),
    (lambda: transposed(padding="same"), "pads by integers"),
    (lambda: transposed(bias=t(6)), r"bias must have shape \(4,\)"),
    (lambda: fused(activation="swish"), "activation must be one of .* got 'swish'"),
    (lambda: fused(x(), t(6, 4)), "weight must have 3 to 5 axes"),
    (lambda: fused(x().long(), w().long()), "float dtype or int8"),
    (lambda: fused(side_input=x()), r"side_input must have shape \(1, 6, 3, 3\)"),
    (lambda: fused(side_input=y().double()), "side_input has dtype float64"),
    (lambda: fused(bias=t(1)), "bias must have shape"),
    (lambda: fused(conv_scale=t(4)), r"conv_scale must have shape \(\) or \(6,\)"),
    (lambda: fused(conv_scale=t(6).long()), "conv_scale has dtype int64"),
    (lambda: fused(side_input=y(), side_scale=t(6)), r"side_scale must have shape \(\)"),
    (lambda: int8(activation="gelu"), "'relu' or None for int8"),
    (lambda: int8(bias=t(6, dtype=INT8)), "bias has dtype int8, but must be float32"),
    (lambda: int8(bias=t(6, requires_grad=True)), "int8 .* has no gradients"),
    (lambda: fused(*[t(1, 2**17, 1, dtype=INT8)] * 2), "could overflow int32"),
    (lambda: ops.conv(x(), w(), None, *geometry(stride=(0, 1))), "stride must be at least 1"),
    (lambda: ops.conv(x(), w(), None, *geometry(padding=(0, 0))), "padding 4"),
    (lambda: ops.conv(x(), w(), None, *geometry((), (), ())), "1, 2 or 3 spatial axes"),
    (lambda: ops.conv(x(), w(), None, *geometry(rule="other")), "padding_rule must be"),
    (lambda: ops.conv(x(), w(), None, *geometry(padding=[1] * 4, rule="same")), "must be zeros"),
    (lambda: ops.conv_transpose(y(), w(), None, *geometry(), [0] * 3), "output_padding needs"),
    (lambda: ops.conv_input_grad(x(), w(), *geometry(), x().shape, ORDER), "grad_output must"),
    (lambda: ops.conv_input_grad(y(), w(), *geometry(), (1, 4, 5), ORDER), "input must have 4"),
    (lambda: ops.conv_input_grad(y(), w(), *geometry(), (-1, 4, 5, 5), ORDER), "at least 0"),
    (lambda: ops.conv_input_grad(y(), w(), *geometry(), x().shape, (0, 1, 1, 3)), "dim_order"),
    (lambda: ops.conv_weight_grad(x(), y(), *geometry(), (6, 4, 2, 2), ORDER), "grad_output must"),
    (lambda: ops.conv_weight_grad(x(), y().half(), *geometry(), w().shape, ORDER), "dtype"),
    (lambda: raw_fused(x(), w(), "ReLU"), "lower case"),
    (lambda: raw_fused(x(), w(), vect_c=True), "vect_c needs int8"),
    (lambda: raw_fused(x().to(INT8), w().to(INT8), vect_c=True), "VECT_C input must have shape"),
    (lambda: raw_fused(t(1, 1, 5, 5, 4).to(INT8), w().to(INT8), vect_c=True), "multiple of 4"),
    (lambda: raw_fused(x().to(INT8), w().to(INT8), keep=True), "keep_preactivation"),
    (lambda: ops.epilogue_grad(y(), x(), "relu", 0.0, True), "saved must have shape"),
    (lambda: ops.epilogue_grad(y(), None, "relu", 0.0, True), "saved must be given"),
    (lambda: ops.epilogue_grad(y(), y(), "other", 0.0, True), "activation must be one of"),
    (lambda: ops.epilogue_grad(t(3), None, "none", 0.0, True), "3 to 5 axes"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=[text for _, text in BAD_CALLS])
def test_the_same_error_on_real_and_fake_tensors(call, message):
    with pytest.raises(RuntimeError, match=message) as real:
        call()
    with FakeTensorMode(), pytest.raises(RuntimeError) as fake:
        call()
    assert str(fake.value) == str(real.value)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: conv(stride=1.0), "stride takes integers, got 1.0"),
        (lambda: conv(dilation=(1, 1.5)), "dilation takes integers"),
        (lambda: conv(padding=None), "padding takes integers"),
        (lambda: conv(stride="1"), "stride takes integers"),
        (lambda: conv(groups=True), "groups takes integers"),
        (lambda: conv([1.0], w()), "input must be a Tensor"),
        (lambda: conv(x(), None), "weight must be a Tensor"),
        (lambda: conv(x(), w(), 1.0), "bias must be a Tensor"),
        (lambda: fused(conv_scale=[1.0]), "conv_scale must be a real number"),
        (lambda: fused(side_input=1.0), "side_input must be a Tensor"),
    ],
)
def test_wrong_types(call, message):
    with pytest.raises(TypeError, match=message):
        call()


def test_an_integer_past_64_bits():
    with pytest.raises(RuntimeError, match="stride"):
        conv(stride=2**70)


def test_a_result_too_large_for_memory():
    with pytest.raises(RuntimeError, match="allocate"):
        functional.conv1d(t(1, 1, 5, dtype=torch.float64), t(1, 1, 3).double(), padding=2**46)


def test_tensors_without_plain_storage():
    conv()
    freed = x()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage was freed"):
        conv(freed, w())
    with pytest.raises(RuntimeError, match="storage was freed"):
        ops.epilogue_grad(freed, None, "none", 0.0, True)
    with pytest.raises(RuntimeError, match="input must be a strided tensor"):
        conv(x().to_sparse(), w())
    with pytest.raises(RuntimeError, match="weight must be a strided tensor"):
        conv(x(), w().to_sparse())
