"""A researcher's table of attacks against victims. Every cell is cached in the output folder."""

import json
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor

from advmint import makers, processes
from advmint.attacks import make_attack
from advmint.attacks.attack import OTHER_ATTACKS
from advmint.attacks.recipes import SOURCES
from advmint.attacks.sources import SourceLike, source_name
from advmint.budget import Eps, make_budget
from advmint.data import ImageSet, as_image_set
from advmint.data.examples import ExampleWriter, match_examples, output_names
from advmint.errors import InputError, require_choice, require_counts, warn
from advmint.evaluation import distortion
from advmint.evaluation.rates import attack_rates
from advmint.evaluation.scoring import Victim, Victims, load_victims
from advmint.evaluation.table import RATES, Table
from advmint.files import digest, read_tensors, write_tensors
from advmint.generators import load_generator
from advmint.jobs import example_view, located_examples
from advmint.makers import Maker
from advmint.models import Model, ModelLike, load_models
from advmint.models.ensemble import target_labels
from advmint.models.sizing import adapted, at_working_size
from advmint.options import Size, function_file, source_digest, split_options
from advmint.progress import Progress, silent
from advmint.runs import Location, open_run
from advmint.tensors import differentiable
from advmint.training import Session
from advmint.training.sweep import Columns, sweep


@dataclass(frozen=True)
class _Entry:
    """One row of the table, for one seed."""

    attack: str
    surrogate: str
    weights: set[str]
    """The fingerprints of its surrogates, to mark white-box cells."""
    key: str
    source: Any
    """A folder's examples, or a function that gives a maker."""
    eps: float | None
    training_passes: int | None = None
    seen: int = 0
    paired: bool = True


def run_comparison(
    data: Location | ImageSet,
    attacks: Sequence[SourceLike | Path],
    victims: Victims,
    out: Location,
    *,
    surrogates: ModelLike | Sequence[ModelLike] | None = None,
    ensemble: bool = False,
    repeats: int = 1,
    rate: str | None = None,
    eps: Eps = None,
    norm: str = "linf",
    steps: int | None = None,
    target: int | str | None = None,
    size: int | str | Size | None = None,
    resize: str = "squash",
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "auto",
    device: str | torch.device | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Table:
    """Each attack is a name with options, a source of your own, a generator's folder or a folder of examples."""
    require_counts(repeats=repeats, batch_size=batch_size)
    make_budget(eps, norm, default=None).in_8_bits()
    if not attacks:
        raise InputError("Give at least one attack.")
    with differentiable():
        whole, models, helpers = (
            as_image_set(data),
            load_victims(victims, device),
            load_models(surrogates, device),
        )
        images = at_working_size(whole.sample(limit, seed), size, resize, [*helpers, *models])
        targets = target_labels(target, images)
        rate = rate or ("hit_target" if targets else "fooled" if images.labels else "changed")
        require_choice(
            "rate for this data",
            rate,
            [
                name
                for name in RATES
                if name == "changed" or (targets if name == "hit_target" else images.labels)
            ],
        )
        tested = [Victim(model, images, targets, batch_size) for model in adapted(models, images)]
        helpers = adapted(helpers, images)
        options = {"eps": eps, "norm": norm, "steps": steps, "precision": precision, "batch_size": batch_size}
        builder = _Builder(
            whole,
            images,
            [helpers] if ensemble else [[one] for one in helpers],
            tested[0].model,
            target,
            options,
            range(seed, seed + repeats),
            device,
        )
        rows = [entries for attack in attacks for entries in builder.rows(attack)]
        images.fingerprints()
        with open_run(
            out,
            {"command": "compare", **images.identity()},
            inputs=[*whole.paths, *builder.read],
            overwrite=overwrite,
        ) as run:
            cells = _Cells(images, tested, run.folder / "cells", Session(seed, progress))
            table = Table(
                rate,
                len(images),
                [victim.name for victim in tested],
                [cells.row(entries, rate) for entries in rows],
            )
            processes.on_first(lambda: table.save(run.folder))
            return table


class _Builder:
    """Checks each attack, and turns it into rows before any long work."""

    def __init__(
        self,
        whole: ImageSet,
        images: ImageSet,
        groups: list[list[Model]],
        victim: Model,
        target: Any,
        options: dict[str, Any],
        seeds: range,
        device: Any,
    ) -> None:
        self.whole, self.images, self.groups, self.victim = (
            whole,
            images,
            [group for group in groups if group],
            victim,
        )
        self.target, self.options, self.seeds, self.device = target, options, seeds, device
        self.read: list[Path] = []
        self._described = {model: model.describe() for group in groups for model in group}

    def rows(self, attack: SourceLike | Path) -> Iterator[list[_Entry]]:
        name = split_options(attack)[0] if isinstance(attack, str) else ""
        builtin = name.lower() in SOURCES or name.lower() in OTHER_ATTACKS or function_file(name)
        if isinstance(attack, Path) or (name and not builtin and Path(str(attack)).is_dir()):
            self.read.append(folder := Path(str(attack)))
            stored = (folder / "generator.json").exists()
            yield from self._generator(folder) if stored else [[self._examples(folder)]]
            return
        if not self.groups:
            raise InputError(f"{source_name(attack)} is not a folder, and as an attack it needs --surrogate.")
        for group in self.groups:
            attacks = {seed: make_attack(attack, group, seed=seed, **self.options) for seed in self.seeds}
            identity = source_name(attack) + source_digest(attack)
            yield [self._attack(source_name(attack), identity, chosen) for chosen in attacks.values()]

    def _attack(self, label: str, identity: str, attack: Any, **details: Any) -> _Entry:
        attack.budget = attack.budget.in_8_bits()
        for model in attack.models if attack.entry.needs_gradients else ():
            model.require_gradients()
        described = [self._described[model] for model in attack.models]
        key = digest(
            json.dumps(
                [
                    identity,
                    described,
                    vars(attack.budget),
                    self.options["steps"],
                    attack.precision,
                    self.target,
                    attack.seed,
                ]
            )
        )

        def bind() -> Maker:
            # A copy, so that its tuned surrogates are freed when the cell is done.
            return makers.from_attack(
                replace(attack, _surrogates=[]),
                self.images,
                target_labels(self.target, self.images),
                self.victim,
            )

        return _Entry(
            label,
            " + ".join(model.name for model in attack.models),
            {entry["weights"] for entry in described},
            key,
            bind,
            attack.eps,
            **details,
        )

    def _generator(self, folder: Path) -> Iterator[list[_Entry]]:
        generator = load_generator(folder, device=self.device)
        generator.require_fit(self.images.shape)
        identity, record = json.dumps(generator.describe()), generator.record
        if seen := int(self.images.among(record["fingerprints"]).sum()):
            warn(f"{folder} was trained on {seen} of these {len(self.images)} images. Its row is marked.")
        details = {
            "training_passes": generator.passes,
            "seen": seen,
            "paired": record["method"] != "unrestricted",
        }
        if generator.searches:
            for group in self.groups or [[]]:
                yield [
                    self._attack(str(folder), identity, generator.as_attack(group, seed=seed), **details)
                    for seed in self.seeds
                ]
            return
        budget = generator.budget.in_8_bits()
        bind = lambda: makers.from_generator(
            generator, self.images, self.options["batch_size"], self.options["precision"], budget
        )  # noqa: E731
        yield [
            _Entry(
                str(folder),
                *_made_on(record),
                digest(identity, self.options["precision"]),
                bind,
                budget.eps,
                **details,
            )
        ]

    def _examples(self, folder: Path) -> _Entry:
        examples, made = located_examples(folder)
        rows, examples = match_examples(self.whole, examples, partial=len(self.images) < len(self.whole))
        places = {self.whole.names[row]: place for place, row in enumerate(rows)}
        if lacking := sum(name not in places for name in self.images.names):
            raise InputError(f"{folder} has no example for {lacking} of the {len(self.images)} images.")
        examples = examples.subset([places[name] for name in self.images.names])
        if (view := example_view(examples, None, "squash")).size != self.images.shape[1:]:
            raise InputError(
                f"The examples in {folder} measure {view.size[0]}x{view.size[1]}. Give that as --size."
            )
        examples = examples.viewed(replace(view, channels=self.images.shape[0]))
        return _Entry(
            str(folder), *_made_on(made), digest(examples.identity()["data"]), examples, made.get("eps")
        )


def _made_on(record: dict[str, Any]) -> tuple[str, set[str]]:
    surrogates = [entry for entry in record.get("surrogates", ()) if isinstance(entry, dict)]
    return " + ".join(entry["name"] for entry in surrogates), {entry["weights"] for entry in surrogates}


class _Cells:
    def __init__(self, images: ImageSet, victims: Sequence[Victim], folder: Path, session: Session) -> None:
        self.images, self.victims, self.folder, self.session = images, victims, folder, session
        for victim in victims:
            victim.clean = self._predictions("clean", "clean images", images, victim)

    def row(self, entries: Sequence[_Entry], rate: str) -> dict[str, Any]:
        first, outcomes = entries[0], [self._made(entry) for entry in entries]
        notes = [note for _, note in outcomes]
        cells = {}
        for victim in self.victims:
            answers = [
                self._predictions(entry.key, entry.attack, examples, victim)
                for entry, (examples, _) in zip(entries, outcomes, strict=True)
            ]
            rates = [
                attack_rates(victim.clean, answer, victim.labels, victim.targets, paired=first.paired)
                for answer in answers
            ]
            values = {
                name: [one.value for seeds in rates if (one := seeds.get(name)) and one.value is not None]
                for name in (*RATES, "clean_accuracy")
            }
            cells[victim.name] = {name: fmean(listed) if listed else None for name, listed in values.items()}
            cells[victim.name] |= {
                "deviation": stdev(values[rate]) if len(values[rate]) > 1 else None,
                "white_box": victim.described["weights"] in first.weights,
            }
        passes = [float(note["attack/passes"].mean()) for note in notes if "attack/passes" in note]
        return {
            **{
                "attack": first.attack,
                "surrogate": first.surrogate,
                "eps": first.eps,
                "seeds": len(entries),
                "seen": first.seen,
            },
            "passes": fmean(passes) if passes else None if isinstance(first.source, ImageSet) else 0,
            "training_passes": first.training_passes,
            "distortion": distortion.summarise(
                {key: torch.cat([note[key] for note in notes]) for key in notes[0]}, self.images.shape
            )
            if first.paired
            else None,
            "victims": cells,
        }

    def _cached(self, key: str, stage: str, sets: Sequence[ImageSet], prepare: Any) -> Columns:
        """`prepare` gives the arguments of a sweep. It is called only if the result is not there yet."""
        path = self.folder / f"{key}.safetensors"
        if processes.on_first(path.exists):
            return read_tensors(path)
        work, *rest = prepare()
        columns = sweep(stage, sets, work, replace(self.session, work=self.folder / f"{key}.work"), *rest)

        def keep() -> None:
            write_tensors(path, columns)
            shutil.rmtree(self.folder / f"{key}.work", ignore_errors=True)

        processes.on_first(keep)
        return columns

    def _made(self, entry: _Entry) -> tuple[ImageSet, Columns]:
        if isinstance(entry.source, ImageSet):
            measure = lambda rows, clean, examples: distortion.measure(clean, examples)  # noqa: E731
            return entry.source, self._cached(
                entry.key, f"Measuring {entry.attack}", [self.images, entry.source], lambda: (measure, 16)
            )
        folder, files = self.folder / entry.key, output_names(self.images.names)
        with ExampleWriter() as writer:

            def prepare() -> tuple[Any, ...]:
                maker = entry.source()

                def work(rows: slice, pixels: Tensor) -> Columns:
                    examples, notes = maker.make(rows, pixels)
                    writer.write(folder, files[rows], examples)
                    return notes | distortion.measure(pixels, examples)

                return work, maker.batch_size, writer.wait

            notes = self._cached(entry.key, f"{entry.attack} on {entry.surrogate}", [self.images], prepare)
        return ImageSet(self.images.names, [folder / file for file in files], view=self.images.view), notes

    def _predictions(self, key: str, label: str, images: ImageSet, victim: Victim) -> Tensor:
        cell = f"{key}-{digest(json.dumps(victim.described | {'name': None}))}"
        work = lambda rows, pixels: {"predictions": victim.predict(pixels)}  # noqa: E731
        return self._cached(
            cell, f"Scoring {label} on {victim.name}", [images], lambda: (work, victim.tuned.batch_size)
        )["predictions"]
