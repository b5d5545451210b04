"""A converted model under the rest of PyTorch, held to the stock model."""

import copy
import gc
import io
import pickle

import pytest
import torch
from networks import Network, assert_close, assert_same_step, image, kernels_run, pair
from torch import func, nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import dilconv
from benchmarks.child import in_fresh_process
from benchmarks.machine import resident_bytes

ANY_SIZE = (
    {0: torch.export.Dim.DYNAMIC, 2: torch.export.Dim.DYNAMIC, 3: torch.export.Dim.DYNAMIC},
)


def test_compile_with_inductor_serves_any_size_from_one_graph():
    stock, model = pair()
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    assert_same_step(compiled, stock, image())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(compiled, stock, image(4, 17, 21))
        assert len(kernels_run(compiled, image().requires_grad_())) == 6


@pytest.mark.parametrize("strict", [False, True])
def test_export_saves_and_loads(strict):
    stock, model = pair()
    file = io.BytesIO()
    program = torch.export.export(model, (image(),), dynamic_shapes=ANY_SIZE, strict=strict)
    torch.export.save(program, file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert len(kernels_run(loaded, image())) == 6
    assert_same_step(loaded, stock, image(3, 17, 20))


def test_fx_symbolic_trace():
    stock, model = pair()
    traced = torch.fx.symbolic_trace(model)
    assert len(kernels_run(traced, image())) == 6
    assert_same_step(traced, stock, image())


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_jit_trace_saves_and_loads():
    stock, model = pair()
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(model, image()), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    assert len(kernels_run(loaded, image())) == 6
    assert_same_step(loaded, stock, image(3, 17, 20))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*deprecated")
def test_jit_script_after_revert():
    stock, model = pair()
    assert_same_step(torch.jit.script(dilconv.revert(model)), stock, image())


def per_sample_gradients(model, x):
    def loss(parameters, sample):
        return func.functional_call(model, parameters, sample[None]).square().sum()

    return func.vmap(func.grad(loss), in_dims=(None, 0))(dict(model.named_parameters()), x)


def jacobian(model, x):
    return func.jacrev(model)(x[:1, :, :5, :6])


def hessian(model, x):
    return func.hessian(lambda x: model(x).square().sum())(x[:1, :, :4, :4])


def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad((slope.norm() - 1).square(), list(model.parameters()))


def reentrant_checkpoint(model, x, use_reentrant=True):
    x = x.clone().requires_grad_()
    checkpoint(model, x, use_reentrant=use_reentrant).square().sum().backward()
    return x.grad, [parameter.grad for parameter in model.parameters()]


def plain_checkpoint(model, x):
    return reentrant_checkpoint(model, x, use_reentrant=False)


def inference_mode(model, x):
    with torch.inference_mode():
        return model(x.clone())


def deepcopied(model, x):
    return copy.deepcopy(model)(x)


def pickled(model, x):
    return pickle.loads(pickle.dumps(model))(x)


@pytest.mark.parametrize(
    "use",
    [
        per_sample_gradients,
        jacobian,
        hessian,
        gradient_penalty,
        reentrant_checkpoint,
        plain_checkpoint,
        inference_mode,
        deepcopied,
        pickled,
    ],
)
def test_matches_stock(use):
    stock, model = pair(Network().double())
    x, results = image().double(), []
    assert kernels_run(lambda: results.append(use(model, x)))
    assert_close(results[0], use(stock, x), 1e-11)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 3e-2), (torch.float16, 4e-3)])
def test_autocast_with_a_gradient_scaler(dtype, tolerance):
    def train(model, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=256)
        with torch.autocast("cpu", dtype):
            output = model(x)
        scaler.scale(output.float().square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert scaler.get_scale() == 256
        return output, [parameter.grad for parameter in model.parameters()]

    network = Network()
    network.largest = nn.Identity()  # rounding would decide its ties, and so reroute gradients
    stock, model = pair(network)
    x = image()
    assert_close(train(model, x), train(stock, x), tolerance)


def test_meta_device():
    stock = Network()
    with torch.device("meta"):
        model = dilconv.convert(Network())
        output = model(image())
    output.sum().backward()
    assert output.is_meta
    assert output.shape == stock(image()).shape
    model.zero_grad()
    model.to_empty(device="cpu").load_state_dict(stock.state_dict())
    assert_same_step(model, stock, image())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
    ids=["old weight norm", "old spectral norm", "weight norm", "spectral norm", "pruning"],
)
def test_computed_weights(wrap, convert_first):
    def build(convert):
        torch.manual_seed(0)
        model = convert(Network()) if convert_first else Network()
        wrap(model.dilated)
        wrap(model.up)
        return convert(model)

    stock, model = build(lambda model: model), build(dilconv.convert)
    assert list(model.state_dict()) == list(stock.state_dict())
    assert_same_step(model, stock, image())
    assert len(kernels_run(model, image())) == 6


def test_flop_counter():
    def count(model):
        with FlopCounterMode(display=False) as counter:
            output = model(image())
            forward = counter.get_total_flops()
            output.sum().backward()
        return forward, counter.get_total_flops()

    network = Network()
    network.depthwise = nn.Identity()  # torch counts a grouped weight gradient as if it were dense
    stock, model = pair(network)
    assert count(model) == count(stock)
    assert min(count(model)) > 0


def growth_over_ten_thousand_sizes():
    torch.manual_seed(0)
    layer = dilconv.convert(nn.Conv2d(1, 2, 3, padding=2, dilation=2))
    data = torch.randn(1, 1, 100, 100)
    sizes = [(height, width) for height in range(1, 101) for width in range(1, 101)]
    sizes = [sizes[i] for i in torch.randperm(len(sizes))]

    def run(part):
        with torch.no_grad():
            for height, width in part:
                layer(data[..., :height, :width])
        for _ in range(4):  # each pass stops tracking one more level of nested tuples
            gc.collect()
        return len(gc.get_objects()), resident_bytes("VmRSS")

    warm_objects, warm_bytes = run(sizes[:4000])
    objects, resident = run(sizes[4000:])
    return objects - warm_objects, resident - warm_bytes


def test_memory_stays_flat_over_ten_thousand_sizes():
    # Resident memory depends on the heap that other tests leave behind.
    objects, resident = in_fresh_process(growth_over_ten_thousand_sizes)
    # Keeping even one object for each of the last 6000 sizes would break the first bound.
    assert objects < 1000
    assert resident < 8 << 20
