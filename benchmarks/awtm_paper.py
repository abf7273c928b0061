"""The experiments of AWTM, on MNIST or CIFAR-10. Repeat the command to resume it.

Parts: `headline` (AWTM, our generator and controls against the plain victims, with pictures and the MSE
distributions), `defended` (every attack against all nine victims), `alpha`, `claim` (a random against a
fixed classifier) and `time`.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import torch
from common import PICTURES, markdown, parser, percents, progress, trained
from torchvision.transforms.functional import gaussian_blur

import advmint
from advmint.data import ImageSet
from advmint.data.examples import ExampleWriter, output_names
from advmint.evaluation.table import Table
from advmint.models import Model
from advmint.tensors import to_unit

PARTS = ("headline", "defended", "alpha", "claim", "time")


@dataclass(frozen=True)
class Setting:
    victims: dict[str, int]
    """Each victim of the quick schedule, with its epochs."""
    rms: float
    published: float
    eps: float
    paper_epochs: int
    quick_epochs: int


SETTINGS = {
    "mnist": Setting({"fnn,width=0.25": 3, "lenet": 3, "resnet18,width=0.25": 1}, 0.15, 66.0, 0.1, 70, 6),
    "cifar10": Setting(
        {"cnn,width=0.5": 5, "resnet9,width=0.25": 6, "resnet34,width=0.25": 5}, 0.08, 79.8, 0.05, 50, 4
    ),
}


class Experiment:
    def __init__(self, data: Path, out: Path, full: bool, limit: int | None) -> None:
        self.train, self.test = (
            advmint.open_data(data, split=split).sample(limit, 0) for split in ("train", "test")
        )
        self.name = "mnist" if self.test.shape[0] == 1 else "cifar10"
        self.setting, self.full, self.out = (
            SETTINGS[self.name],
            full,
            out / f"{self.name}-{'full' if full else 'quick'}",
        )
        self.width, self.epochs = (
            (1.0, self.setting.paper_epochs) if full else (0.5, self.setting.quick_epochs)
        )
        self.ball = {"norm": "l2", "eps": self.setting.rms * math.sqrt(math.prod(self.test.shape))}

    def fitted(self, name: str, arch: str, epochs: int, **options: Any) -> Model:
        advmint.fit_classifier(
            self.train,
            arch=arch,
            epochs=100 if self.full else epochs,
            eps=self.setting.eps,
            sample=10,
            out=self.out / name,
            progress=progress,
            **options,
        )
        return advmint.load_model(self.out / name)

    def victims(self, *defences: str, only: Sequence[str] = ()) -> dict[str, Model]:
        models = {}
        for defence in defences:
            for arch, epochs in self.setting.victims.items():
                plain = arch.partition(",")[0]
                if only and plain not in only:
                    continue
                name = plain if defence == "none" else f"{defence[0].upper()}-{plain}"
                models[name] = self.fitted(
                    name, plain if self.full else arch, epochs, defence=defence, fixed_set=defence != "none"
                )
        return models

    @cached_property
    def classifier(self) -> Model:
        return self.fitted("random-classifier", f"random-classifier,width={self.width}", 4)

    def awtm(self, alpha: float | None = None, *, fixed: bool = False) -> Path:
        classifier = self.classifier
        if fixed:
            module: Any = classifier.module
            classifier = Model(torch.nn.Sequential(module.trunks[0], module.heads[0]), classifier.card)
        folder = self.out / f"awtm-{'steered' if alpha is None else alpha}{'-fixed' * fixed}"
        return trained(
            folder,
            classifier,
            self.train,
            method="awtm",
            alpha=alpha,
            rms=0.99 * self.setting.rms,
            width=self.width,
            epochs=self.epochs,
        )

    def ours(self) -> Path:
        return trained(self.out / "ours", self.classifier, self.train, **self.ball)

    def gan(self, method: str) -> Path:
        length = {"epochs": 60} if self.full else {"updates": 150}
        return trained(
            self.out / method,
            self.classifier,
            self.train,
            method=method,
            batch_size=64,
            **length,
            **self.ball,
        )

    def controls(self) -> dict[str, Path]:
        """Gaussian noise and blur, each as strong as the published RMS allows."""
        clean = to_unit(self.test.pixels(range(len(self.test))))
        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
        changes = {
            "noise": lambda x, level: x + level / 10 * noise[: len(x)],
            "blur": lambda x, level: gaussian_blur(x, [15, 15], [level, level]),
        }
        for name, change in changes.items():
            low, high, part = 0.0, 5.0, clean[:1000]
            for _ in range(12):
                middle = (low + high) / 2
                too_far = (change(part, middle).clamp(0, 1) - part).square().mean().sqrt() > self.setting.rms
                low, high = (low, middle) if too_far else (middle, high)
            with ExampleWriter() as writer:
                pixels = (change(clean, low).clamp(0, 1) * 255).round().byte()
                writer.write(self.out / name, output_names(self.test.names), pixels)
        return {name: self.out / name for name in changes}

    def show(
        self,
        title: str,
        attacks: dict[str, Any],
        victims: dict[str, Model],
        limit: int | None = None,
        **options: Any,
    ) -> Table:
        limit = None if self.full else limit
        table = advmint.run_comparison(
            self.test,
            list(attacks.values()),
            victims,
            self.out / f"scores-{limit or 'all'}",
            limit=limit,
            progress=progress,
            **options,
        )
        accuracies = [100 * cell["clean_accuracy"] for cell in table.rows[0]["victims"].values()]
        rows: list[list[Any]] = [["clean accuracy", "", "", *accuracies, None]]
        for name, row in zip(attacks, table.rows, strict=True):
            rows += [
                [name, f"{row['distortion']['rms']:.3f}", rate, *percents(table, row, rate)]
                for rate in ("misclassified", "fooled")
            ]
        print(
            f"\n{self.name}, {table.images} test images: {title}\n\n"
            + markdown(["Attack", "RMS", "Rate", *victims, "Mean"], rows),
            flush=True,
        )
        return table

    def headline(self) -> None:
        generators = {"awtm": self.awtm(), "default generator": self.ours()}
        table = self.show(
            f"no target model (published: {self.setting.published})",
            generators | self.controls(),
            self.victims("none"),
        )
        draw(self.name, self.test, generators, table)

    def defended(self) -> None:
        victims = self.victims("none", "fgsm", "pgd")
        generators = {"awtm": self.awtm(), "default generator": self.ours()}
        self.show(
            "generators",
            generators | {name: self.gan(name) for name in ("advgan", "ge-advgan", "ge-advgan++")},
            victims,
            2000,
        )
        for name, surrogate in self.victims("none").items():
            self.show(
                f"on {name}",
                {"fgsm": "fgsm", "pgd": "pgd"},
                victims,
                2000,
                surrogates=surrogate,
                eps=self.setting.eps,
            )
            self.show(
                f"on {name}", {"jsma": "jsma", "deepfool": "deepfool"}, victims, 200, surrogates=surrogate
            )

    def alpha(self) -> None:
        weights = (0, 0.001, 0.01, 0.1)
        self.show(
            "the weight α", {f"α = {alpha:g}": self.awtm(alpha) for alpha in weights}, self.victims("none")
        )

    def claim(self) -> None:
        self.show(
            "the classifier", {"random": self.awtm(), "fixed": self.awtm(fixed=True)}, self.victims("none")
        )

    def time(self) -> None:
        images, surrogate = (
            to_unit(self.test.pixels(range(min(200, len(self.test))))),
            list(self.victims("none").values())[1],
        )
        makers: dict[str, Any] = {
            name: advmint.load_generator(folder)
            for name, folder in (("awtm", self.awtm()), ("default generator", self.ours()))
        }
        makers |= {name: advmint.make_attack(name, surrogate) for name in ("fgsm", "pgd", "jsma", "deepfool")}
        rows = []
        for name, make in makers.items():
            make(images[:2])
            start = time.perf_counter()
            make(images)
            rows.append([name, (time.perf_counter() - start) * 10_000 / len(images)])
        print("\n" + markdown(["Attack", "Seconds per 10,000 images"], rows))


def draw(name: str, test: ImageSet, generators: dict[str, Path], table: Table) -> None:
    clean = to_unit(test.pixels(test.sample_rows(10, 0)))
    rows = {"clean": clean} | {
        label: advmint.load_generator(folder)(clean) for label, folder in generators.items()
    }
    figure, panels = plt.subplots(
        len(rows) + 1, figsize=(7, 5.2), height_ratios=[1] * len(rows) + [1.3], layout="constrained"
    )
    for panel, (label, images) in zip(panels, rows.items(), strict=False):
        panel.imshow(
            torch.cat(list(images), 2).permute(1, 2, 0).squeeze(2),
            cmap="gray",
            vmin=0,
            vmax=1,
            interpolation="nearest",
        )
        panel.set_title(label, fontsize=9, loc="left")
        panel.axis("off")
    for label, row in zip(generators, table.rows, strict=False):
        histogram = row["distortion"]["mse"]["histogram"]
        panels[-1].stairs(histogram["counts"], histogram["edges"], label=label)
    panels[-1].set(xlabel="MSE per image", ylabel="Images")
    panels[-1].legend(frameon=False)
    figure.savefig(PICTURES / f"awtm-{name}.png", dpi=100)


def main() -> None:
    arguments = parser(__doc__, "a folder with the training and test files of MNIST or CIFAR-10")
    arguments.add_argument("--full", action="store_true", help="the paper's widths and epochs; needs a GPU")
    arguments.add_argument("--part", nargs="+", choices=PARTS, default=PARTS)
    arguments.add_argument("--limit", type=int, help="use this many images of each split, for a trial run")
    given = arguments.parse_args()
    experiment = Experiment(given.data, given.out, given.full, given.limit)
    for part in given.part:
        getattr(experiment, part)()


if __name__ == "__main__":
    main()
