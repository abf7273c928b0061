"""Speed beside the peers, as ratios from one run. `peers.py` has the settings and how to install them.

Parts: `attacks` (each iterative attack that a peer has), `shapes` (PGD by model, size and batch), `minimal`
(DeepFool, C&W and JSMA), `command` (PGD from files to files, with start-up) and `generators`.
`attacks` also draws success against cost, as docs/images/speed.svg.
"""

import shutil
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import timm
import torch
from common import PICTURES, SURROGATE, VIT, markdown, parser, save_chart
from generator_speed import generators
from peers import ITERATIVE, MINIMAL, RECIPES, peer_attack
from timing import apart, command_time, load, peak_gigabytes, timed
from torch import nn
from torchvision.transforms import Normalize

import advmint
from advmint.data.examples import ExampleWriter

OURS = {"advmint": "auto", "advmint in fp32": "fp32"}


class Case(NamedTuple):
    attack: str
    model: str = SURROGATE
    size: int = 224
    batch: int = 8


class Result(NamedTuple):
    seconds: float
    success: float
    distance: float
    gigabytes: float


def model_for(case: Case) -> nn.Module:
    sized = {"img_size": case.size} if case.model == VIT else {}
    network = timm.create_model(case.model.removeprefix("timm/"), pretrained=True, **sized)
    if case.attack in MINIMAL:  # Some peers differentiate every class, so keep ten.
        whole, network.fc = network.fc, nn.Linear(network.fc.in_features, 10)
        network.fc.load_state_dict({name: value[::100] for name, value in whole.state_dict().items()})
    return nn.Sequential(
        Normalize(network.pretrained_cfg["mean"], network.pretrained_cfg["std"]), network
    ).eval()


def measure(library: str, case: Case, data: Path) -> Result:
    torch.manual_seed(0)
    model, images = model_for(case), load(data, case.batch, case.size)
    with torch.no_grad():
        labels, runners_up = model(images).topk(2).indices.T.contiguous()
    if library in OURS:
        options = (ITERATIVE | MINIMAL)[case.attack]
        attack = advmint.make_attack(case.attack, model, precision=OURS[library], **options)
    else:
        attack = peer_attack(library, case.attack, model, images, runners_up)
    seconds, examples = timed(lambda: attack(images.detach(), labels).detach(), 0.4)
    gigabytes = peak_gigabytes()
    with torch.no_grad():
        won = model(examples).argmax(1) != labels
    distance = (examples - images)[won].flatten(1).norm(dim=1).mean()
    return Result(seconds, 100 * float(won.float().mean()), float(distance), gigabytes)


def race(cases: list[Case], data: Path) -> dict[Case, dict[str, Result]]:
    """Prints each case against its fastest peer. The minimal-norm attacks are always in float32."""
    minimal, results, rows = cases[0].attack in MINIMAL, {}, []
    ours = list(OURS)[: 1 if minimal else None]
    for case in cases:
        peers = [library for library, recipes in RECIPES.items() if case.attack in recipes]
        found = results[case] = {library: apart(measure, library, case, data) for library in ours + peers}
        fastest = min(peers, key=lambda library: found[library].seconds)
        us, peer = found["advmint"], found[fastest]
        rows.append(
            [
                f"`{case.attack}`",
                *("ViT-Tiny" if case.model == VIT else "ResNet-18", case.size, case.batch, fastest),
                *(f"{peer.seconds / found[library].seconds:.1f}×" for library in ours),
                f"{us.success:.0f} / {peer.success:.0f}",
                *[f"{us.distance:.3f} / {peer.distance:.3f}"] * minimal,
                f"{us.gigabytes:.1f} / {peer.gigabytes:.1f}",
            ]
        )
    head = [
        "Attack",
        "Model",
        "Size",
        "Batch",
        "Fastest peer",
        *ours,
        "Success",
        *["L2"] * minimal,
        "Peak GB",
    ]
    print(markdown(head, rows), end="\n\n", flush=True)
    return results


def attacks(data: Path, out: Path) -> None:
    results = race([Case(name) for name in ITERATIVE], data)
    figure, panel = plt.subplots(figsize=(7.5, 4), layout="constrained")
    for case, found in results.items():
        points = sorted((1000 * one.seconds / case.batch, one.success) for one in found.values())
        panel.plot(*zip(*points, strict=True), color="#cccccc", linewidth=0.7, zorder=0)
        panel.annotate(case.attack, points[0], (-5, 2), textcoords="offset points", ha="right", fontsize=7)
    for library in (*OURS, *RECIPES):
        own = [(case, found[library]) for case, found in results.items() if library in found]
        costs = [1000 * one.seconds / case.batch for case, one in own]
        panel.scatter(costs, [one.success for _, one in own], 18, label=library)
    panel.set(xscale="log", xlabel="Milliseconds per image", ylabel="White-box success, %")
    panel.legend(frameon=False)
    save_chart(figure, PICTURES / "speed.svg")


def shapes(data: Path, out: Path) -> None:
    race([Case("pgd", m, size, n) for m in (SURROGATE, VIT) for size in (224, 32) for n in (64, 1)], data)


def minimal(data: Path, out: Path) -> None:
    race([Case(name, size=32) for name in MINIMAL], data)


def command(data: Path, out: Path) -> None:
    for count in (64, 1):
        files, names = out / f"files-{count}", [f"{index}.png" for index in range(count)]
        with ExampleWriter() as writer:
            writer.write(files, names, (load(data, count, 224) * 255).round().byte())
        line = [
            "generate",
            files,
            "--attack",
            "pgd",
            "--surrogate",
            SURROGATE,
            "--out",
            out / f"ours-{count}",
        ]
        ours = command_time("-m", "advmint", *line)
        theirs = command_time(
            Path(__file__).with_name("peer_command.py"), SURROGATE, files, out / f"peer-{count}"
        )
        print(
            f"advmint generate --attack pgd, {count} files: {theirs / ours:.1f}× a torchattacks script",
            flush=True,
        )


PARTS = {part.__name__: part for part in (attacks, shapes, minimal, command, generators)}


def main() -> None:
    arguments = parser(__doc__, "the NIPS 2017 folder")
    arguments.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    given = arguments.parse_args()
    shutil.rmtree(out := given.out / "speed", ignore_errors=True)
    out.mkdir(parents=True)
    for part in given.part:
        PARTS[part](given.data, out)


if __name__ == "__main__":
    main()
