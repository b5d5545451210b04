"""Stores what users may store, written by the dilconv that is imported, in a new folder.

    PYTHONPATH=a/built/checkout/of/the/release python tests/released/write_fixtures.py format3

A format's folder is written once. format1 is commit a2b2422, and format2 is commit c67c369.
"""

import io
import json
import sys
import zipfile
from pathlib import Path

import released_interface
import torch
from released_models import MODELS, network
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import dilconv

FOLDER = Path(__file__).parent / sys.argv[1]
TRACED = ("converted", "fused")
EXPORTED = ("layers1d", "functions", "converted", "fused")


class OpCalls(TorchDispatchMode):
    """Keeps the arguments and results of the first calls of each of dilconv's ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.namespace == "dilconv" and len(kept := self.calls.setdefault(op.name(), [])) < 3:
            call = list(args), kwargs or {}, result
            kept.append(tree_map_only(torch.Tensor, lambda t: t.detach().clone(), call))
        return result


def save_trace(model, input, path):
    """Without its debugging records, which hold the writer's file names."""
    torch.jit.save(torch.jit.trace(model, input), whole := io.BytesIO())
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                target.writestr(entry, source.read(entry))


def save_program(model, input, path, rewrite=lambda program: program):
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    program = rewrite(torch.export.export(model, (input,), dynamic_shapes=sizes))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, path)


def main():
    FOLDER.mkdir()
    torch.manual_seed(0)
    results, ops = {}, OpCalls()
    for name, (build, rank) in MODELS.items():
        model, input = build(), torch.randn(2, 2, *[(12,), (8, 7), (5, 4, 5)][rank - 1])
        with ops:
            with torch.no_grad():
                output = model(input)
            leaf = input.clone().requires_grad_()
            model(leaf).square().sum().backward()
        model.zero_grad()
        results[name] = {
            "input": input,
            "output": output,
            "input_grad": leaf.grad,
            "state": model.state_dict(),
        }
        if name != "parametrized":  # torch refuses to pickle those
            torch.save(model, FOLDER / f"{name}.pickle.pt")
        if name in TRACED:
            save_trace(model, input, FOLDER / f"{name}.trace.pt")
        if name in EXPORTED:
            save_program(model, input, FOLDER / f"{name}.pt2")
    model, input = network(), results["converted"]["input"]
    save_program(model, input, FOLDER / "frozen.program.pt2", dilconv.fuse)
    with torch.no_grad():
        torch.save({"input": input, "output": model(input)}, FOLDER / "frozen.results.pt")
    torch.save(results, FOLDER / "results.pt")
    torch.save(ops.calls, FOLDER / "op_calls.pt")

    descriptor = dilconv.ConvolutionDescriptor(2, strides=2, dilations=(1, 3), padding="same")
    report = dilconv.explain(dilconv.nn.Conv1d(2, 2, 3), torch.randn(1, 2, 8))
    functions = [dilconv.convert, dilconv.fuse, dilconv.functional.conv2d, dilconv.tf.conv2d]
    torch.save((descriptor, report, functions), FOLDER / "objects.pt")

    signatures = released_interface.signatures()
    lines = [f" {json.dumps(name)}: {json.dumps(value)}" for name, value in signatures.items()]
    (FOLDER / "signatures.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    (FOLDER / "schemas.txt").write_text("\n".join(released_interface.schemas()) + "\n")
    (FOLDER / "torch_version.txt").write_text(torch.__version__.split("+")[0] + "\n")


if __name__ == "__main__":
    main()
