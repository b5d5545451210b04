"""Writes a suite's JSON, Markdown and plot into the folder that --out names."""

import argparse
import dataclasses
import json

from benchmarks import machine, peers, plot
from benchmarks.results import Result


def save(name: str, result: Result, args: argparse.Namespace) -> None:
    if not args.out:
        return
    args.out.mkdir(parents=True, exist_ok=True)
    report = {"machine": machine.describe(args.device), **dataclasses.asdict(result)}
    for saved, target in zip(report["targets"], result.targets, strict=True):
        saved["met"] = target.met
    (args.out / f"{name}.json").write_text(json.dumps(report, indent=1) + "\n")
    (args.out / f"{name}.md").write_text(result.render(markdown=True) + "\n")
    if name in plot.DRAWINGS and result.column("ratio") and peers.installed("matplotlib"):
        plot.DRAWINGS[name](report, args.out / f"{name}.svg")
