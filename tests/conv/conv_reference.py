"""Convolution by its definition, in float64. It shares no code with the package or with torch."""

import itertools

import numpy as np
import torch


def _meetings(case):
    """For each tap: the tap, the output cells that it feeds and the input cells that they read."""
    for tap in itertools.product(*map(range, case.kernel)):
        outputs, inputs = [], []
        for axis, t in enumerate(tap):
            outputs.append([])
            inputs.append([])
            for o in range(case.output[axis]):
                i = o * case.stride[axis] + t * case.dilation[axis] - case.padding[axis][0]
                if 0 <= i < case.size[axis]:
                    outputs[axis].append(o)
                    inputs[axis].append(i)
        yield (..., *tap), (..., *np.ix_(*outputs)), (..., *np.ix_(*inputs))


def three_passes(case, input, weight, grad):
    """The output, the input gradient and the weight gradient."""
    groups, batch = case.groups, case.batch
    x = input.double().cpu().numpy().reshape(batch, groups, -1, *case.size)
    w = weight.double().cpu().numpy().reshape(groups, case.outs, case.ins, *case.kernel)
    dy = grad.double().cpu().numpy().reshape(batch, groups, -1, *case.output)
    y, dx, dw = np.zeros(dy.shape), np.zeros(x.shape), np.zeros(w.shape)
    cells = "xyz"[: len(case.size)]
    for tap, outputs, inputs in _meetings(case):
        y[outputs] += np.einsum(f"ngi{cells},goi->ngo{cells}", x[inputs], w[tap])
        dx[inputs] += np.einsum(f"ngo{cells},goi->ngi{cells}", dy[outputs], w[tap])
        dw[tap] += np.einsum(f"ngo{cells},ngi{cells}->goi", dy[outputs], x[inputs])
    return {
        "forward": torch.from_numpy(y).reshape(grad.shape),
        "input_grad": torch.from_numpy(dx).reshape(input.shape),
        "weight_grad": torch.from_numpy(dw).reshape(weight.shape),
    }
