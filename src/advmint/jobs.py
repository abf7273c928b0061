"""Files in, files out: writing a folder of examples, and scoring one."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from advmint import makers, processes
from advmint.attacks import make_attack
from advmint.attacks.attack import warn_of_flat
from advmint.attacks.sources import SourceLike, source_name
from advmint.budget import Budget, Eps, make_budget
from advmint.data import ImageSet, as_image_set, open_data
from advmint.data.examples import ExampleWriter, examples_in, match_examples, output_names
from advmint.data.images import View
from advmint.errors import InputError, a_few, require_choice, require_counts
from advmint.evaluation import Report, findings
from advmint.evaluation.assembly import assemble
from advmint.evaluation.scoring import Victim, Victims, load_victims, score_clean, score_examples
from advmint.files import digest, read_json, write_json
from advmint.generators import Generator, load_generator
from advmint.models import ModelLike, load_models
from advmint.models.ensemble import target_labels
from advmint.models.sizing import adapted, at_working_size
from advmint.options import Size, parse_size, source_digest
from advmint.progress import Progress, log, silent
from advmint.runs import Location, open_run, recorded_settings
from advmint.tensors import differentiable
from advmint.training import Session
from advmint.training.sweep import Columns, sweep

_SEEN = "examples/seen.json"


def run_generation(
    data: Location | ImageSet,
    out: Location,
    *,
    generator: Generator | Location | None = None,
    attack: SourceLike | None = None,
    surrogates: ModelLike | Sequence[ModelLike] | None = None,
    eps: Eps = None,
    norm: str | None = None,
    steps: int | None = None,
    target: int | str | None = None,
    mask: Location | None = None,
    size: int | str | Size | None = None,
    resize: str | None = None,
    limit: int | None = None,
    image_format: str = "png",
    seed: int = 0,
    batch_size: int | None = None,
    precision: str = "auto",
    device: str | torch.device | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> dict[str, Any]:
    """Write `out/adversarial`, and `out/clean` if images were resized. Returns the run's settings."""
    if image_format.lower().lstrip(".") != "png" or Path(out).suffix.lower() in (".jpg", ".jpeg"):
        raise InputError(
            "Examples are written as PNG only. JPEG is lossy, and would erase part of the perturbation."
        )
    if (generator is None) == (attack is None):
        raise InputError("Give either --generator, or --attack with --surrogate.")
    require_counts(batch_size=batch_size, limit=limit)
    asked = make_budget(eps, norm or "linf", default=None).in_8_bits()
    whole = as_image_set(data)
    names = dict(zip(whole.names, output_names(whole.names), strict=True))
    images, models = whole.sample(limit, seed), load_models(surrogates, device)
    inputs = [*images.paths, *([Path(generator)] if isinstance(generator, str | Path) else [])]
    settings: dict[str, Any] = {
        "command": "generate",
        "seed": seed,
        "target": target,
        "steps": steps,
        "precision": precision,
        "limit": limit,
    }
    if generator is not None:
        generator = (
            generator if isinstance(generator, Generator) else load_generator(generator, device=device)
        )
        images = at_working_size(
            images,
            size or generator.shape[1:],
            resize or generator.record["resize"],
            channels=generator.shape[0],
        )
        budget = _generator_budget(generator, asked, norm)
        settings |= {"generator": generator.describe(), "surrogates": generator.record["surrogates"]}
        if not generator.searches:
            unused = {"--surrogate": surrogates or None, "--steps": steps, "--mask": mask}
            if target is not None and str(target) != str(generator.record["target"]):
                unused["--target"] = target
            if given := [name for name, value in unused.items() if value is not None]:
                raise InputError(
                    f"{a_few(given)} cannot change a trained generator. Leave it out, or use --attack."
                )
            settings["target"], chosen = generator.record["target"], None
        else:
            chosen = generator.as_attack(
                adapted(models, images),
                seed=seed,
                batch_size=batch_size,
                **({"steps": steps} if steps else {}),
            )
    else:
        images = at_working_size(images, size, resize or "squash", models)
        chosen = make_attack(
            attack,
            adapted(models, images),
            eps=eps,
            norm=asked.norm,
            steps=steps,
            seed=seed,
            precision=precision,
            batch_size=batch_size,
        )  # type: ignore[arg-type]
        budget = chosen.budget.in_8_bits()
        settings["attack"] = source_name(attack) + source_digest(attack)  # type: ignore[arg-type]
    if chosen is None:
        assert generator is not None
        maker = makers.from_generator(generator, images, batch_size, precision, budget)
    else:
        chosen.budget, chosen.mask = budget, None if mask is None else _read_mask(mask, images)
        maker = makers.from_attack(chosen, images, target_labels(target, images))
        settings |= {
            "surrogates": [model.describe() for model in chosen.models],
            "mask": None if mask is None else digest(chosen.mask.numpy().tobytes()),
        }
        images.fingerprints()  # Decoding everything now finds a damaged file before the long work.
    settings |= {**images.identity(), **vars(budget), "images": len(images)}
    with open_run(out, settings, inputs=inputs, overwrite=overwrite) as run, ExampleWriter() as writer:
        if run.finished:
            return settings
        resized = images.is_resized
        run.reserve(len(images) * math.prod(images.shape) * (1 + resized))
        if resized:
            log.info(
                f"Images are resized to {images.shape[1]}x{images.shape[2]}; their clean versions go to {run.folder / 'clean'}."
            )
        known = set(generator.record["fingerprints"]) if isinstance(generator, Generator) else set()

        def work(rows: slice, pixels: Tensor) -> Columns:
            examples, notes = maker.make(rows, pixels)
            files = [names[name] for name in images.names[rows]]
            writer.write(run.folder / "adversarial", files, examples)
            if resized:
                writer.write(run.folder / "clean", files, pixels)
            return notes

        notes = sweep(
            "Making examples",
            [images],
            work,
            Session(seed, progress, run.work),
            maker.batch_size,
            writer.wait,
        )
        if known:
            processes.on_first(lambda: write_json(run.folder / _SEEN, {"fingerprints": sorted(known)}))
        warn_of_flat(notes.get("attack/flat", torch.zeros(0)), "the attack")
    return settings


def _generator_budget(generator: Generator, asked: Budget, norm: str | None) -> Budget:
    own = generator.budget.in_8_bits()
    if asked.eps is None and norm in (None, own.norm):
        return own
    if own.eps is not None and (asked.norm != own.norm or own.is_exceeded_by(asked.eps or 0)):
        raise InputError(f"This generator was trained for {own}. It can be scaled down, but not to {asked}.")
    return asked


def _read_mask(path: Location, images: ImageSet) -> Tensor:
    return (
        open_data(path)
        .viewed(View(images.shape[1:], 1, images.view.resize if images.view else "squash"))
        .pixels([0])
        > 127
    )


def located_examples(adversarial: Location) -> tuple[ImageSet, dict[str, Any]]:
    """The examples in a folder and, if advmint wrote them, the settings of that run."""
    folder = Path(adversarial).expanduser()
    if (folder / "adversarial").is_dir():
        return examples_in(folder / "adversarial"), recorded_settings(folder)
    return examples_in(folder), recorded_settings(folder.parent) if folder.name == "adversarial" else {}


def example_view(examples: ImageSet, size: Any, resize: str) -> View:
    if len(sizes := {shape[1:] for shape in examples.own_shapes}) > 1:
        raise InputError(
            f"The examples differ in size: {a_few(sorted(sizes), 3)}. Score each size separately."
        )
    if parse_size(size) not in (None, own := sizes.pop()):
        raise InputError(
            f"The examples measure {own[0]}x{own[1]}, and resizing would weaken them. Leave out --size."
        )
    return View(own, max(shape[0] for shape in examples.own_shapes), resize)


def run_evaluation(
    data: Location | ImageSet,
    adversarial: Location,
    victims: Victims,
    out: Location | None = None,
    *,
    clean: Location | None = None,
    eps: Eps = None,
    norm: str | None = None,
    target: int | str | None = None,
    size: int | str | Size | None = None,
    resize: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    device: str | torch.device | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Report:
    """Score a folder of examples made by any tool. `clean` is that tool's own resized clean images."""
    require_counts(batch_size=batch_size, limit=limit)
    images, (examples, made) = as_image_set(data), located_examples(adversarial)
    folder = examples.paths[0]
    budget = make_budget(
        eps if eps is not None else made.get("eps"),
        norm or (made.get("norm", "linf") if eps is None else "linf"),
        default=None,
    )
    require_choice(
        "way to resize", resize := resize or made.get("resize", "squash"), ("squash", "crop", "pad")
    )
    partial = limit is not None or made.get("limit") is not None or made.get("command") == "audit"
    rows, examples = match_examples(images, examples, partial=partial)
    if made.get("images", len(rows)) != len(rows):
        raise InputError(f"{folder} should hold {made['images']} examples, but {len(rows)} are there.")
    images = images.subset(rows)
    kept = images.sample_rows(limit or len(images), seed)
    if clean is not None:
        _, given = match_examples(images, examples_in(Path(clean).expanduser()))
        images = replace(images, originals=given.originals, paths=images.paths + given.paths)
    view = example_view(examples, size, resize)
    images, examples = images.subset(kept).viewed(view), examples.subset(kept).viewed(view)
    target = made.get("target") if target is None else target
    with differentiable():
        models = adapted(load_victims(victims, device), images)
        scored = [Victim(model, images, target_labels(target, images), batch_size) for model in models]
        surrogates = {entry["weights"] for entry in made.get("surrogates", ()) if isinstance(entry, dict)}
        for victim in scored:
            victim.white_box = victim.described["weights"] in surrogates
        settings = {
            "command": "evaluate",
            **images.identity(),
            **vars(budget),
            "examples": examples.identity()["data"],
            "target": target,
            "seed": seed,
        }
        settings |= {
            "victims": [victim.described for victim in scored],
            "made_with": {key: made.get(key) for key in ("attack", "generator", "surrogates", "seed")}
            if made
            else None,
        }
        with (
            open_run(out, settings, inputs=[*images.paths, folder], overwrite=overwrite)
            if out
            else nullcontext() as run
        ):
            if run and run.finished:
                return Report.load(run.folder)
            session = Session(seed, progress, run.work if run else None)
            score_clean(scored, images, session)
            paired = made.get("generator", {}).get("method") != "unrestricted"
            trial = score_examples(scored, images, examples, session, eps=budget.eps, paired=paired)
            found = list(
                findings.about_budget(
                    budget, trial.measured or {}, images.shape, images.is_resized and not made
                )
            )
            seen = folder.parent / _SEEN
            if made and seen.exists() and (count := int(images.among(read_json(seen)["fingerprints"]).sum())):
                found.append(findings.trained_on(count, len(images), "the generator"))
            report = assemble(images, examples, scored, [trial], budget, settings, found)
            if run:
                processes.on_first(lambda: report.save(run.folder))
            return report
