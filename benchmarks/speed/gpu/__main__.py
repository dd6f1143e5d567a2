"""Races dbx_lib against Keras and PyTorch on a GPU, or shrunk on CPUs. See benchmarks/README.md."""

import argparse
import json
import os
import platform
import statistics
import sys
import tempfile
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.speed.contest import Contender, processor_name, race
from benchmarks.speed.gpu import jpegs, report
from benchmarks.speed.gpu.report import TARGET_CORES, TITLES, Result
from benchmarks.speed.gpu.workload import FULL, SHRUNK, SOURCES, Workload
from dbx_lib.launch.devices import find_gpus


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed.gpu", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("gpu", "cpu"), default="gpu")
    add("--torch", type=os.path.abspath, default=sys.executable, help="a Python that has PyTorch")
    add("--photos", type=Path, help="a folder of JPEG files; without it, they are made up")
    add("--output", type=Path, default="runs/benchmark/gpu.json")
    add("--networks", nargs="+", choices=FULL, default=list(FULL))
    add("--contenders", nargs="+", choices=TITLES, default=list(TITLES))
    add("--precision", choices=("float16", "bfloat16"), default="float16")
    add("--batch-factor", type=float, default=1.0, help="multiplies every batch size")
    add("--cores", type=int, default=TARGET_CORES, help="the most that are used")
    add("--rounds", type=int, default=3)
    options = parser.parse_args()
    if min(options.batch_factor, options.cores, options.rounds) <= 0:
        parser.error("--batch-factor, --cores and --rounds must be more than 0.")
    if options.device == "gpu" and not find_gpus():
        parser.error("Found no NVIDIA GPU. `--device cpu` runs shrunk.")
    if options.photos and not any(jpegs.found_in(options.photos)):
        parser.error(f"{options.photos} has no upright colour JPEG files.")
    return options


def measure(name: str, workload: Workload, options: argparse.Namespace) -> Result:
    """A contender runs alone, since a frozen process would keep its share of the GPU's memory."""
    library, _, mode = name.partition("-")
    python = options.torch if library == "torch" else sys.executable
    contender = Contender(f"gpu.with_{library}", [json.dumps(workload), mode], python=python)
    print(f"Timing {workload.network.name} with {TITLES[name]}.", file=sys.stderr, flush=True)
    try:
        race([contender], options.rounds * len(SOURCES))
    except (RuntimeError, OSError) as error:  # the others' figures are still worth having
        print(error, file=sys.stderr, flush=True)
        return Result(error=str(error))
    rates = {source: contender.rates[n :: len(SOURCES)] for n, source in enumerate(SOURCES)}
    return Result(images_per_second=rates, facts=contender.facts)


def confine(cores: int, *, on_gpu: bool) -> int:
    """Leaves the contenders one GPU and at most so many cores. Returns how many those are."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["CUDA_VISIBLE_DEVICES"] = first_gpu if on_gpu else ""
    return len(os.sched_getaffinity(0))


def compile_quickly() -> None:
    """Compiling is nearly all of a shrunk race's time."""
    flags = "--xla_backend_optimization_level=0"
    if metadata.version("tensorflow").startswith("2.19."):
        flags += " --xla_cpu_use_thunk_runtime=false"  # which can deadlock over many kernels
    os.environ["XLA_FLAGS"] = flags


def main(folder: Path) -> None:
    options = parse()
    options.output.parent.mkdir(parents=True, exist_ok=True)
    on_gpu = options.device == "gpu"
    cores = confine(options.cores if on_gpu else min(2, options.cores), on_gpu=on_gpu)
    if not on_gpu:
        compile_quickly()
    networks, count, seconds = (FULL, 2048, 10.0) if on_gpu else (SHRUNK, 16, 0.05)
    workloads = []
    for network, batch_size in (networks[key] for key in options.networks):
        size = max(2, round(batch_size * options.batch_factor))
        workloads.append(
            Workload(network, size, options.precision, on_gpu, cores, seconds, str(folder))
        )
    photos = jpegs.found_in(options.photos) if options.photos else jpegs.made_up()
    sizes = jpegs.lay_out(photos, max(count, *(w.batch_size for w in workloads)), folder)

    results, comparisons, problems = dict[str, dict[str, Result]](), [], []
    for workload in workloads:
        title = workload.network.name
        found = results[title] = {n: measure(n, workload, options) for n in options.contenders}
        problems += [f"{TITLES[n]} failed on {title}." for n, one in found.items() if one.error]
        weights = {name: one.facts["weights"] for name, one in found.items() if not one.error}
        if len(set(weights.values())) > 1:
            problems.append(f"The contenders' {title} differ in their weights: {weights}.")
            found = {}
        comparisons += report.compare(title, found, has_masks=workload.network.has_masks)

    devices = {one.facts.get("device") for found in results.values() for one in found.values()}
    record: dict[str, Any] = {
        "device": ", ".join(sorted(filter(None, devices))),
        "is_shrunk": not on_gpu,
        "processor": processor_name(),
        "cores": cores,
        "versions": {"dbx_lib": metadata.version("dbx-lib"), "python": platform.python_version()},
        "precision": options.precision,
        "photos": {"folder": options.photos, "mean_bytes": round(statistics.mean(sizes))},
        "networks": [w.network._asdict() | {"batch_size": w.batch_size} for w in workloads],
        "results": {t: {n: asdict(one) for n, one in f.items()} for t, f in results.items()},
        "comparisons": [asdict(one) | {"verdict": one.verdict} for one in comparisons],
        "problems": problems,
    }
    print(f"{record['device']}, {options.precision}; {cores} core(s) of {record['processor']}.")
    print("", *report.rates_table(results), "", *report.targets_table(comparisons), "", sep="\n")
    if not on_gpu:
        print("These networks are shrunk, so the figures and verdicts say nothing about a GPU.")
    elif cores != TARGET_CORES:
        print(f"The target for JPEG files is set for {TARGET_CORES} cores, not for {cores}.")
    options.output.write_text(json.dumps(record, indent=2, default=str))
    print(f"Wrote {options.output}.")
    if problems:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
