"""The default generator against `advgan` and `ge-advgan`, each at its defaults, for equal training time.

The settings lie away from the transfer protocol: MNIST, CIFAR-10, and on the NIPS images a ViT as the
surrogate, or two surrogates.
"""

import shutil
import time
from pathlib import Path
from typing import Any, NamedTuple

from awtm_models import Models
from common import SURROGATE, VICTIMS, VIT, markdown, nips_rows, parser, percents, progress

import advmint
from advmint.data import ImageSet


class Setting(NamedTuple):
    train: ImageSet
    test: ImageSet
    surrogates: Any
    victims: Any
    options: dict[str, Any]
    trial_updates: int
    """Timed first, to find how many updates fill the default generator's time."""


def small(data: Path, out: Path, eps: float, surrogate: str, victims: list[str]) -> Setting:
    """With the classifiers of `awtm_paper.py`, on 2,000 test images."""
    stock = Models(data, out)
    models = stock.victims(only=[surrogate, *victims])
    return Setting(stock.train, stock.test.sample(2000, 0), models.pop(surrogate), models, {"eps": eps}, 25)


def photographs(data: Path, *surrogates: str) -> Setting:
    return Setting(nips_rows(data, 1, 800), nips_rows(data, 801, 900), surrogates, VICTIMS, {"size": 224}, 3)


SETTINGS = {
    "mnist": lambda data, out: small(data, out, 0.3, "lenet", ["fnn", "resnet18"]),
    "cifar10": lambda data, out: small(data, out, 8 / 255, "resnet9", ["cnn"]),
    "vit": lambda data, out: photographs(data, VIT),
    "two": lambda data, out: photographs(data, SURROGATE, VIT),
}


class Stopwatch:
    """Processor time between the first and the last report of training, so loading does not count."""

    def __init__(self) -> None:
        self.moments: list[float] = []

    def __call__(self, stage: str, done: float, total: float) -> None:
        self.moments.append(time.process_time())

    @property
    def seconds(self) -> float:
        return self.moments[-1] - self.moments[0]


def trained(setting: Setting, folder: Path, method: str, **length: int) -> Stopwatch:
    options = setting.options | length | {"method": method, "progress": (watch := Stopwatch())}
    advmint.train_generator(setting.surrogates, setting.train, **options).save(folder / method)
    return watch


def main() -> None:
    arguments = parser(__doc__, "the folder of the setting's data set")
    arguments.add_argument("setting", choices=SETTINGS)
    arguments.add_argument("--passes", type=int, help="of the default generator, which sets the time")
    given = arguments.parse_args()
    setting = SETTINGS[given.setting](given.data, given.out)
    shutil.rmtree(folder := given.out / "equal-time" / given.setting, ignore_errors=True)
    spent = {"default": trained(setting, folder, "default", passes=given.passes).seconds}
    for method in ("advgan", "ge-advgan"):
        warm = trained(setting, folder, method, updates=setting.trial_updates).moments
        warm = warm[len(warm) // 5 : -1]
        updates = round(spent["default"] * (len(warm) - 1) / (warm[-1] - warm[0]))
        spent[method] = trained(setting, folder, method, updates=max(1, updates)).seconds
    table = advmint.run_comparison(
        setting.test,
        [folder / method for method in spent],
        setting.victims,
        given.out / "scores",
        size=setting.options.get("size"),
        progress=progress,
    )
    rows = [
        [method, f"{seconds / spent['default']:.2f}", row["training_passes"], *percents(table, row, "fooled")]
        for (method, seconds), row in zip(spent.items(), table.rows, strict=True)
    ]
    accuracies = [100 * cell["clean_accuracy"] for cell in table.rows[0]["victims"].values()]
    rows.append(["clean accuracy", None, None, *accuracies, None])
    print(markdown(["Method", "Time", "Passes", *table.victims, "Mean fooled"], rows))


if __name__ == "__main__":
    main()
