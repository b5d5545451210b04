"""What the executor promises for every op, called raw."""

import threading

import pytest
import torch
from torch._subclasses import FakeTensorMode

import dilconv
from dilconv._runtime import planning

GEOMETRY = [1, 1], [1, 1, 1, 1], [1, 1], 1, "explicit"
ORDER = [0, 1, 2, 3]
WINDOW = [2, 2], [1, 1], [1, 1], [1, 1], [0, 1, 0, 1]
POOL = [3, 3], [1, 1], [1, 1], [1, 1], False
CHAIN = *GEOMETRY, False, [], "relu", 0.0, "relu", 0.0, False, ORDER, 0
# Each tensor is named by its shape. Sizes are the same before and after.
X, W, C, S, INDICES = (2, 4, 8, 8), (4, 4, 3, 3), (4,), (), "indices"
CALLS = {
    "conv": ([X, W, C], GEOMETRY),
    "conv_transpose": ([X, W, C], (*GEOMETRY, [0, 0])),
    "conv_input_grad": ([X, W], (*GEOMETRY, X, ORDER)),
    "conv_weight_grad": ([X, X], (*GEOMETRY, W, ORDER)),
    "conv_bias_activation": ([X, W, C, X, C, S], (*GEOMETRY, "gelu", 0.0, 1.0, 1.0, False, True)),
    "epilogue_grad": ([X, X], ("relu", 0.0, True)),
    "conv_chain": ([X, W, C, X, C, C, C], CHAIN),
    "chain_weight_grad": ([X, X], (*GEOMETRY, W, ORDER, [], "relu", 0.0)),
    "moments": ([X], (2, True)),
    "reduce_window": ([X, S], ("sum", *WINDOW, False)),
    "reduce_window_with_indices": ([X, S], ("max", *WINDOW, False)),
    "max_pool": ([X], POOL),
    "max_pool_with_indices": ([X], POOL),
    "avg_pool": ([X], (*POOL, True, None)),
    "avg_pool_backward": ([X], ([8, 8], False, *POOL, True, None)),
    "window_scatter": ([X, INDICES], ([8, 8], *WINDOW)),
    "scan": ([X], (1, "sum", False, False)),
    "linear_recurrence": ([X, X], (1, False)),
}
EVERY_OP = pytest.mark.parametrize("name", CALLS)


def view_of(shape, device):
    """With an offset, so that its address is not null once its storage is freed."""
    if shape == INDICES:
        return torch.arange(64, device=device).view(8, 8).repeat(2, *X[:2], 1, 1)[1]
    return torch.randn(2, *shape, device=device)[1]


def call_of(name, device="cpu"):
    shapes, rest = CALLS[name]
    op = getattr(torch.ops.dilconv, name).default
    return (lambda tensors: op(*tensors, *rest)), [view_of(shape, device) for shape in shapes]


def first_call(call, tensors):
    try:
        return call(tensors)
    except RuntimeError as error:
        if "no CUDA kernel scales or activates its input" not in str(error):
            raise
        pytest.skip("on CUDA, only `vendor` takes a prologue")


def test_these_are_all_the_ops():
    # The compile backend defines more in Python, once some test has imported it.
    names = {schema.name for schema in torch._C._jit_get_all_schemas()} - torch.library._defs
    assert {name for name in names if name.startswith("dilconv::")} == {
        f"dilconv::{name}" for name in (*CALLS, "bound", "bound_tuple")
    }


@EVERY_OP
@pytest.mark.parametrize("vendor", [False, True])
@pytest.mark.parametrize("keeps_most", [False, True])
def test_a_tensor_outside_its_storage_is_refused(name, keeps_most, vendor, device):
    for position in range(len(CALLS[name][0])):
        call, tensors = call_of(name, device)
        with dilconv.options._override_state(vendor=vendor, libraries=not vendor):
            first_call(call, tensors)  # so that the job is remembered
            storage = tensors[position].untyped_storage()
            storage.resize_(storage.nbytes() - 1 if keeps_most else 0)
            with pytest.raises(RuntimeError, match=r"storage was (freed|cut to)"):
                call(tensors)


@EVERY_OP
def test_vendor_agrees(name, device):
    call, tensors = call_of(name, device)
    expected = first_call(call, tensors)
    with dilconv.options._override_state(vendor=True, libraries=False):
        torch.testing.assert_close(call(tensors), expected, rtol=1e-4, atol=1e-4, check_stride=True)


@EVERY_OP
def test_fake_results_are_laid_out_like_real_ones(name):
    call, tensors = call_of(name)
    tensors = [t.to(memory_format=torch.channels_last) if t.dim() == 4 else t for t in tensors]

    def layouts(results):
        results = [results] if isinstance(results, torch.Tensor) else results
        return [(result.shape, result.stride(), result.dtype) for result in results]

    with FakeTensorMode() as mode:
        fake = call([mode.from_tensor(tensor) for tensor in tensors])
    assert layouts(fake) == layouts(call(tensors))


@EVERY_OP
@pytest.mark.parametrize("fault", ["dtype", "sparse", "none"])
def test_errors_are_the_same_on_every_way_in(name, fault):
    call, tensors = call_of(name)
    first = tensors[0]
    tensors[0] = {"dtype": first.to(torch.uint16), "sparse": first.to_sparse(), "none": None}[fault]

    def error_of(tensors):
        with pytest.raises(ValueError) as caught:
            call(tensors)
        return type(caught.value), str(caught.value)

    with torch.inference_mode():  # which leaves out every kernel written in Python
        native = error_of(tensors)
    assert issubclass(native[0], RuntimeError)
    if fault == "dtype":
        assert error_of(tensors) == native
        with FakeTensorMode() as mode:
            assert error_of([mode.from_tensor(tensor) for tensor in tensors]) == native


@pytest.mark.parametrize("error", [KeyError("lost"), torch.OutOfMemoryError("no room")])
def test_what_vendor_raises_reaches_the_caller(error, without_libraries, monkeypatch):
    def fail(*args):
        raise error

    call, tensors = call_of("conv")
    with monkeypatch.context() as patch:
        patch.setattr(torch, "convolution", fail)
        with pytest.raises(type(error), match=error.args[0]):
            call(tensors)
    assert call(tensors).shape == X


def test_a_running_kernel_lets_other_threads_run():
    input, weight = torch.randn(1, 1, 1 << 19).double(), torch.randn(1, 1, 512).double()
    seen, finished = [], threading.Event()

    def watch(choices):
        while not finished.is_set():
            if choices:  # recorded just before the kernel starts
                seen.append(True)

    with planning.recording() as choices:
        watcher = threading.Thread(target=watch, args=[choices])
        watcher.start()
        dilconv.functional.conv1d(input, weight)
        count = len(seen)
        finished.set()
        watcher.join()
    assert count > 0
