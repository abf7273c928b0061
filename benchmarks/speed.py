"""Speed beside the peers, as ratios from one run. Each library works in a process of its own.

The peers: pip install --no-deps torchattacks torchattack foolbox eagerpy adversarial-robustness-toolbox,
and pip install gitpython requests scikit-learn six.
"""

import io
import multiprocessing
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from common import SURROGATE, markdown, nips_rows, parser
from PIL import Image
from torch import Tensor, nn
from torchvision.transforms import Normalize

import advmint
from advmint.budget import Budget
from advmint.data.dataset import WORKERS
from advmint.data.images import View, encode_png
from advmint.generators.advgan import PaperGenerator
from advmint.tensors import to_unit

EPS, STEP = 16 / 255, 1.6 / 255
PEERS = ("torchattacks", "torchattack", "foolbox", "art")
Call = Callable[[Tensor, Tensor], Tensor]


def attack_of(library: str, name: str, model: nn.Module, size: int) -> Call | None:
    """Ten steps at matched settings, as each library's documentation builds them."""
    if library.startswith("advmint"):
        return advmint.make_attack(name, model, step_size=STEP, precision=library.partition(" ")[2] or "auto")
    if library in ("torchattacks", "torchattack"):
        kind = getattr(__import__(library), {"pgd": "PGD", "mim": "MIFGSM"}[name])
        return kind(model, eps=EPS, alpha=STEP, steps=10)
    if library == "foolbox":
        import foolbox

        attack, wrapped = (
            foolbox.attacks.LinfPGD(abs_stepsize=STEP, steps=10),
            foolbox.PyTorchModel(model, (0, 1)),
        )
        return (
            (lambda images, labels: attack(wrapped, images, labels, epsilons=EPS)[1])
            if name == "pgd"
            else None
        )
    from art.attacks import evasion
    from art.estimators.classification import PyTorchClassifier

    classifier = PyTorchClassifier(model, nn.CrossEntropyLoss(), (3, size, size), 1000, clip_values=(0, 1))
    kind, own = (
        (evasion.ProjectedGradientDescent, {"num_random_init": 1})
        if name == "pgd"
        else (evasion.MomentumIterativeMethod, {})
    )
    theirs = kind(classifier, eps=EPS, eps_step=STEP, max_iter=10, verbose=False, **own)
    return lambda images, labels: torch.from_numpy(theirs.generate(images.numpy(), labels.numpy()))


def timed(call: Callable[[], Any], least: float = 1.0) -> tuple[float, Any]:
    """The best time of as many calls as fill `least` seconds."""
    times: list[float] = []
    while sum(times) < least:
        start = time.perf_counter()
        result = call()
        times.append(time.perf_counter() - start)
    return min(times), result


def load(data: Path, count: int, size: int) -> Tensor:
    return to_unit(nips_rows(data, 1, count).viewed(View((size, size), 3)).pixels(range(count))).contiguous()


def work(
    library: str, data: Path, name: str, cases: list[tuple[str, int, int]]
) -> tuple[dict[Any, tuple[float, float]], float]:
    network = timm.create_model(name.removeprefix("timm/"), pretrained=True)
    model = nn.Sequential(
        Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]), network
    ).eval()
    results = {}
    for method, size, count in cases:
        images = load(data, count, size)
        labels = model(images).argmax(1)
        if attack := attack_of(library, method, model, size):
            attack(images[:1], labels[:1])
            seconds, examples = timed(lambda: attack(images, labels))  # noqa: B023
            results[method, size, count] = (
                seconds,
                100 * float((model(examples).argmax(1) != labels).float().mean()),
            )
    return results, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def attacks(data: Path, model: str, sizes: list[int], batch: int) -> None:
    cases = [(name, size, count) for size in sizes for count in (batch, 1) for name in ("pgd", "mim")]
    measured = {
        library: apart(work, library, data, model, cases) for library in ("advmint", "advmint fp32", *PEERS)
    }
    rows = []
    for case in cases:
        results = {library: found[case] for library, (found, _) in measured.items() if case in found}
        peer = min(set(PEERS) & set(results), key=results.__getitem__)
        ratios = [f"{results[peer][0] / results[ours][0]:.1f}×" for ours in ("advmint", "advmint fp32")]
        rows.append([*case, peer, *ratios, f"{results['advmint'][1]:.0f} / {results[peer][1]:.0f}"])
    print(
        markdown(
            ["Attack", "Size", "Batch", "Fastest peer", "advmint", "in fp32", "Success, ours / theirs"], rows
        )
    )
    print(
        "Peak memory, GB:",
        ", ".join(f"{library} {memory:.1f}" for library, (_, memory) in measured.items()),
        flush=True,
    )


def paper_network_time(data: Path) -> float:
    network, images = (
        PaperGenerator(Budget(EPS), 3).eval().to(memory_format=torch.contiguous_format),
        load(data, 64, 224),
    )
    with torch.no_grad():
        return timed(lambda: [Budget(EPS).project(network(part), part) for part in images.split(8)], 3)[0]


def training_time(data: Path, precision: str) -> float:
    model, images = advmint.load_model(SURROGATE), load(data, 40, 224)
    advmint.train_generator(model, images[:2], method="ge-advgan", updates=1, precision=precision)
    return timed(
        lambda: advmint.train_generator(model, images, method="ge-advgan", epochs=1, precision=precision)
    )[0]


def generators(data: Path, out: Path) -> None:
    generator, images = advmint.train_generator(SURROGATE, load(data, 8, 224), passes=40), load(data, 64, 224)
    seconds = timed(lambda: generator(images), 3)[0]
    rows = [
        [
            "Generation, tensor to tensor",
            "the paper's network in float32",
            f"{apart(paper_network_time, data) / seconds:.1f}×",
        ]
    ]

    def convert(file: Path) -> io.BytesIO:
        return io.BytesIO(encode_png(np.asarray(Image.open(file).convert("RGB"))))

    shutil.rmtree(out, ignore_errors=True)
    generator.save(out / "generator")
    with ThreadPoolExecutor(WORKERS) as pool:
        bare = timed(lambda: sum(1 for _ in pool.map(convert, sorted((data / "images").iterdir()))))[0]
    options = {"generator": out / "generator", "size": 299, "overwrite": True}
    in_python = timed(lambda: advmint.run_generation(data, out / "made", **options))[0]
    line = [
        sys.executable,
        "-m",
        "advmint",
        "generate",
        data,
        "--generator",
        out / "generator",
        "--size",
        "299",
        "--out",
        out / "again",
    ]
    command = timed(lambda: subprocess.run(line, check=True, capture_output=True))[0]
    for name, seconds in (("`run_generation`", in_python), ("`advmint generate`", command)):
        rows.append(
            [f"{name}, 1,000 files at 299 px", "only decoding and encoding them", f"{bare / seconds:.0%}"]
        )
    plain, tuned = (apart(training_time, data, precision) for precision in ("plain", "auto"))
    rows.append(["One epoch of `ge-advgan`", "the tuned path switched off", f"{plain / tuned:.1f}×"])
    print(markdown(["What", "Against", "Speed"], rows), flush=True)


def main() -> None:
    arguments = parser(__doc__, "the NIPS 2017 folder")
    arguments.add_argument(
        "--part", nargs="+", choices=["attacks", "generators"], default=["attacks", "generators"]
    )
    arguments.add_argument("--model", default=SURROGATE, help="a timm model")
    arguments.add_argument("--size", nargs="+", type=int, default=[224, 32])
    arguments.add_argument("--batch", type=int, default=16)
    given = arguments.parse_args()
    if "attacks" in given.part:
        attacks(given.data, given.model, given.size, given.batch)
    if "generators" in given.part:
        generators(given.data, given.out / "speed")


if __name__ == "__main__":
    main()
