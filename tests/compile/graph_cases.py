"""Runs the passes without Inductor's code generation, and compares a rewrite with its model."""

import copy

import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves

import dilconv
from dilconv import _passes as passes
from dilconv._compile.inductor import decompositions
from dilconv._passes import nodes
from dilconv._passes.chain import Chain, chains

TOLERANCES = {torch.float32: 2e-5, torch.float64: 1e-12, torch.bfloat16: 2e-2, torch.float16: 3e-3}


class Model(nn.Module):
    """`function(self, *inputs)`, with these layers and tensors as attributes."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def trained(norm):
    """A norm whose every tensor matters."""
    for tensor in norm.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return norm


class Rewriter:
    """A Dynamo backend that interprets the graph that ours would give to Inductor."""

    def __init__(self):
        self.graphs = []

    def __call__(self, module, example_inputs):
        def rewrite(module):
            passes.rewrite(module.graph, "inductor")
            module.graph.lint()
            module.recompile()
            self.graphs.append(module.graph)
            return module

        def partition(module, inputs, **settings):
            return min_cut_rematerialization_partition(rewrite(module), inputs, **settings)

        return aot_autograd(
            fw_compiler=lambda module, _: make_boxed_func(module),
            inference_compiler=lambda module, _: make_boxed_func(rewrite(module)),
            partition_fn=partition,
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )(module, example_inputs)


def assert_same(actual, expected):
    """Values, shapes, dtypes and strides, of each tensor in any nesting."""
    for mine, theirs in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            assert mine == theirs
            continue
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        assert _strides(mine) == _strides(theirs)
        error = (mine.double() - theirs.double()).norm()
        assert error <= TOLERANCES.get(theirs.dtype, 0) * theirs.double().norm()


def assert_accurate(actual, eager, exact):
    """As close to float64 as our limits ask, or within 10 times the eager model's own error."""
    for mine, stock, true in zip(*map(tree_leaves, (actual, eager, exact)), strict=True):
        assert (mine.shape, mine.dtype, _strides(mine)) == (
            stock.shape,
            stock.dtype,
            _strides(stock),
        )
        error, usual = ((each.double() - true).norm() for each in (mine, stock))
        assert error <= max(TOLERANCES.get(stock.dtype, 0) * true.double().norm(), 10 * usual)


def frozen(model, **settings):
    return torch.compile(model, backend="dilconv", options={"freeze": True}, **settings)


# The ways to run a model for inference, each made from the model and its inputs.
ROUTES = {
    "fuse": lambda model, *_: dilconv.fuse(model),
    "live": lambda model, *_: torch.compile(copy.deepcopy(model), backend="dilconv"),
    "program": lambda model, *inputs: dilconv.fuse(torch.export.export(model, inputs)).module(),
}


def left_to_torch(fast, *inputs):
    """The ops of a captured model that are no native steps."""
    rows = dilconv.explain(fast, *inputs)
    return [row.op for row in rows if row.algorithm == "torch"]


def _strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def step(model, call, inputs):
    """A training step's outputs, its gradients as one vector, and the buffers after it."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = call(*inputs)
    loss = sum((y.float() + 1).square().sum() for y in tree_leaves(outputs) if y.requires_grad)
    leaves = [*inputs, *(p for p in model.parameters() if p.requires_grad)]
    grads = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return outputs, torch.cat([g.flatten().to(inputs[0].dtype) for g in grads]), [*model.buffers()]


def check(model, *inputs, backend, train=False, **settings):
    """Compiles a copy of the model, and compares one call or training step with another copy's."""
    stock, ours = (copy.deepcopy(model).train(train) for _ in range(2))
    torch.compiler.reset()
    fast = torch.compile(ours, backend=backend, fullgraph=True, **settings)
    if train:
        assert_same(step(ours, fast, inputs), step(stock, stock, inputs))
        return
    with torch.no_grad():
        assert_same((fast(*inputs), [*ours.buffers()]), (stock(*inputs), [*stock.buffers()]))


def rewritten(model, *inputs, **settings):
    """The graph after the passes, having checked that it computes what the model does."""
    rewriter = Rewriter()
    check(model, *inputs, backend=rewriter, **settings)
    (graph,) = rewriter.graphs
    return graph


def chains_of(graph):
    return [Chain.of(node) for node in chains(graph)]


def ops_on_images(graph):
    """The ops, other than views, that write a tensor with more than one value a channel."""
    return [
        nodes.name(node)
        for node in graph.nodes
        if nodes.name(node) and not nodes.is_view(node)
        if any(
            isinstance(t, torch.Tensor) and t.dim() >= 3 and nodes.static(t.shape[-1]) != 1
            for t in tree_leaves(nodes.value(node))
        )
    ]
