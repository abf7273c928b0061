"""`train_generator`, and the table of methods."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from advmint import processes
from advmint.attacks.sources import SourceLike, make_recipe, source_name
from advmint.budget import DEFAULT_EPS, Budget, Eps, make_budget
from advmint.data import ImageSet, as_image_set
from advmint.devices import pick_device, pick_dtype
from advmint.errors import InputError, require_choice, require_counts
from advmint.generators.advgan import GanObjective
from advmint.generators.awtm import AwtmObjective
from advmint.generators.generator import Generator, load_generator
from advmint.generators.latent import LatentObjective
from advmint.generators.pattern import PHOTOGRAPH, DefaultObjective, UniversalObjective
from advmint.generators.setup import GeneratorObjective, Setup
from advmint.generators.uap import UapObjective
from advmint.models import Model, ModelLike, load_model, load_models
from advmint.models.ensemble import data_columns, label_columns, target_labels
from advmint.models.fitting import train_random_classifier
from advmint.models.sizing import adapted, at_working_size
from advmint.models.small import RANDOM_CLASSIFIER
from advmint.models.tuned import PLAIN
from advmint.options import Size, as_list, check_options, keyword_defaults, parse_named, source_digest
from advmint.progress import Progress, log, silent
from advmint.randomness import derive_seed, seeded
from advmint.runs import Location, open_run
from advmint.tensors import differentiable
from advmint.training import Schedule, Session, train

DEFAULT_SURROGATE = "timm/resnet18.a1_in1k"


@dataclass(frozen=True)
class Method:
    objective: Callable[..., GeneratorObjective]
    paper: str
    schedule: Schedule
    small_schedule: Schedule | None = None
    """For images of up to 64 px, where a pass costs a hundredth as much."""
    source: str | None = None
    takes_source: bool = False
    eps: float | None = DEFAULT_EPS
    needs_model: bool = True


_PAPER = Schedule(10, epochs=60)
_LATENT = Schedule(64, epochs=20)
METHODS = {
    "default": Method(
        DefaultObjective,
        "advmint",
        Schedule(4, passes=10_000),
        Schedule(32, passes=100_000),
        takes_source=True,
    ),
    "universal": Method(
        UniversalObjective,
        "advmint",
        Schedule(4, passes=2_000),
        Schedule(32, passes=20_000),
        takes_source=True,
    ),
    "advgan": Method(GanObjective, "Xiao et al. 2018", _PAPER),
    "ge-advgan": Method(GanObjective, "Zhu et al. 2024", _PAPER, source="ssa", takes_source=True),
    "ge-advgan++": Method(GanObjective, "GE-AdvGAN+", _PAPER, source="fsps", takes_source=True),
    "awtm": Method(
        AwtmObjective, "AWTM, PeerJ CS 2021", Schedule(64, epochs=10), eps=None, needs_model=False
    ),
    "uap": Method(UapObjective, "Moosavi-Dezfooli et al. 2017", Schedule(1, passes=20_000), eps=10 / 255),
    "natural": Method(
        partial(LatentObjective, conditional=False), "Zhao et al. 2018", _LATENT, eps=None, needs_model=False
    ),
    "unrestricted": Method(
        partial(LatentObjective, conditional=True), "Song et al. 2018", _LATENT, eps=None, needs_model=False
    ),
}


@dataclass(frozen=True)
class Plan:
    """A checked request to train, before any data is read."""

    name: str
    method: Method
    options: dict[str, Any]
    source: SourceLike | None
    source_options: dict[str, Any]
    steps: int | None
    lengths: dict[str, int | None]
    precision: str

    def schedule(self, data: ImageSet) -> Schedule:
        small = min(data.shape[1:]) <= PHOTOGRAPH and self.method.small_schedule
        if small:  # A few images are learnt by heart long before the budget for a whole data set is spent.
            small = replace(
                small, passes=min(small.passes or 0, max(self.method.schedule.passes or 0, 20 * len(data)))
            )
        schedule = (small or self.method.schedule).unless(**self.lengths)
        if self.source and schedule.passes and self.lengths["batch_size"] is None:
            # A source can take tens of passes an image, and a tiny budget must still buy some updates.
            return replace(schedule, batch_size=max(1, min(schedule.batch_size, schedule.passes // 100)))
        return schedule

    def describe(self) -> dict[str, Any]:
        options = {
            key: value if isinstance(value, int | float | str | None) else repr(value)[:200]
            for key, value in (self.options | self.source_options).items()
        }
        source = self.source and source_name(self.source) + source_digest(self.source)
        return {
            "method": self.name,
            "source": source,
            "steps": self.steps,
            "options": options,
            "precision": self.precision,
        }


def make_plan(
    method: str | None,
    source: SourceLike | None,
    steps: int | None,
    precision: str,
    options: dict[str, Any],
    **lengths: int | None,
) -> Plan:
    name, typed = parse_named(method or "default")
    require_choice("method", name := name.lower(), METHODS)
    chosen, options = METHODS[name], typed | options
    own = {key: value for key, value in keyword_defaults(chosen.objective).items() if key != "conditional"}
    if source is not None and not chosen.takes_source:
        raise InputError(f"The method {name} takes no gradient source. Use ge-advgan, default or universal.")
    if (source := source or chosen.source) is None and steps is not None:
        raise InputError(
            "steps counts the inner steps of a gradient source. Set the length with passes or epochs."
        )
    source_options = {key: options.pop(key) for key in list(options) if source is not None and key not in own}
    check_options(name, options, own)
    if source is not None:
        make_recipe(source, source_options)
    if precision != PLAIN:
        pick_dtype(precision, torch.device("cpu"))
    require_counts(steps=steps)
    chosen.schedule.unless(**lengths)
    return Plan(name, chosen, options, source, source_options, steps, lengths, precision)


def named_surrogates(given: ModelLike | Sequence[ModelLike] | None, device: Any) -> tuple[list[Model], bool]:
    """The surrogates that can be loaded, and whether a random classifier is to be trained beside them."""
    listed = as_list(given)
    loadable = [model for model in listed if model != RANDOM_CLASSIFIER]
    return load_models(loadable, device), len(loadable) < len(listed)


def default_surrogates(data: ImageSet, device: Any) -> tuple[list[Model], bool]:
    """A random classifier for small labelled images, and a pretrained model for anything else."""
    if data.labels is not None and min(data.shape[1:]) <= PHOTOGRAPH:
        log.info("No surrogate was given, so a random classifier is trained on the labelled images.")
        return [], True
    log.info(f"No surrogate was given, so {DEFAULT_SURROGATE} is used.")
    return [load_model(DEFAULT_SURROGATE, device=device)], False


def train_generator(
    model: ModelLike | Sequence[ModelLike] | None,
    images: Any,
    labels: Any = None,
    *,
    method: str | None = None,
    source: SourceLike | None = None,
    eps: Eps = None,
    norm: str = "linf",
    target: int | str | None = None,
    passes: int | None = None,
    epochs: int | None = None,
    updates: int | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    size: int | str | Size | None = None,
    resize: str = "squash",
    seed: int = 0,
    precision: str = "auto",
    device: str | torch.device | None = None,
    out: Location | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
    **options: Any,
) -> Generator:
    """Train a generator on one surrogate, several or none.

    `images` is a batch in [0, 1], a path or the result of `open_data`. `steps` is the K of GE-AdvGAN+'s
    inner loop. With `out`, the run saves there and can be resumed. Other keywords are options of the
    method or of its source.
    """
    plan = make_plan(
        method,
        source,
        steps,
        precision,
        options,
        batch_size=batch_size,
        passes=passes,
        epochs=epochs,
        updates=updates,
    )
    budget = make_budget(eps, norm, default=plan.method.eps)
    with differentiable():
        data, from_files = (
            as_image_set(images, labels, split="train"),
            isinstance(images, str | Path | ImageSet),
        )
        data = data.sample(
            plan.method.schedule.unless(**plan.lengths).most_images if passes or updates else None, seed
        )
        models, random = named_surrogates(model, device)
        if (
            from_files
            and size is None
            and not (models or random)
            and plan.method.needs_model
            and len(data.own_shapes) > 1
        ):
            size = 224
        data = at_working_size(data, size, resize, models) if from_files or size else data
        if not (models or random) and plan.method.needs_model:
            models, random = default_surrogates(data, device)
            data = (
                at_working_size(replace(data, view=None), size, resize, models)
                if from_files and models
                else data
            )
        models = (
            adapted(models, data)
            if from_files or model is None
            else [one.inspect(data.shape) for one in models]
        )
        if not from_files and data.labels and models:
            label_columns(models, torch.from_numpy(data.labels.values), len(data))
        if not random:
            data = data.sample(plan.schedule(data).most_images, seed)
        settings = {
            "command": "train",
            **plan.describe(),
            **plan.lengths,
            **data.identity(),
            **vars(budget),
            "seed": seed,
            "target": target,
        }
        settings |= {"surrogates": [one.describe() for one in models] + [RANDOM_CLASSIFIER] * random}
        with open_run(out, settings, inputs=data.paths, overwrite=overwrite) if out else nullcontext() as run:
            if run and run.finished:
                return load_generator(run.folder, device=device)
            session = Session(seed, progress, run.work if run else None)
            place = models[0].device if models else pick_device(device)
            if random:
                models = [*models, train_random_classifier(data, session, place)]
            generator = carry_out(
                plan, models, data, budget, target, session, place, trust_labels=not from_files
            )
            if run:
                processes.on_first(lambda: generator.save(run.folder))
            return generator


def carry_out(
    plan: Plan,
    models: Sequence[Model],
    data: ImageSet,
    budget: Budget,
    target: int | str | None,
    session: Session,
    device: torch.device,
    *,
    victim: Model | None = None,
    trust_labels: bool = False,
) -> Generator:
    if target == "from-labels":
        raise InputError(
            "A generator learns one target class. Name it, or use an attack for a target per image."
        )
    searches = plan.name in ("natural", "unrestricted")
    for model in models if not (searches or plan.options.get("distil")) else ():
        model.require_gradients()
    targets = target_labels(target, data)
    columns = data_columns(
        models,
        targets or data.labels,
        len(data),
        targeted=bool(targets),
        victim=models[0] if trust_labels and models else victim,
    )
    if targets and not models:
        known = data.labels or targets
        columns = torch.from_numpy(targets.indices("the data", known.classes, known.names))[:, None]
    recipe = None if plan.source is None else make_recipe(plan.source, plan.source_options, training=True)
    schedule, fingerprints = plan.schedule(data), data.fingerprints()
    inner_steps = plan.steps or (recipe.training_steps if recipe else 1)
    data = data.in_memory()
    setup = Setup(
        data,
        [] if searches else models,
        columns,
        bool(targets),
        budget,
        recipe,
        inner_steps,
        schedule,
        session,
        plan.precision,
        device,
    )
    with differentiable(), seeded(derive_seed(session.seed, "generator")):
        objective = plan.method.objective(setup, **plan.options)
    spent = train(
        objective,
        data,
        schedule if budget.eps != 0 else Schedule(2, updates=1),
        session,
        "Training the generator",
        device,
    )
    record = {
        **plan.describe(),
        **vars(budget),
        "shape": list(data.shape),
        "resize": data.working_view.resize,
        "target": target,
        "seed": session.seed,
        "passes": spent.passes,
        "updates": spent.updates,
        "batch_size": schedule.batch_size,
        "images": len(data),
        "surrogates": [model.describe() for model in models or objective.setup.models],
        **objective.extras(),
        "fingerprints": fingerprints,
    }
    return Generator(objective.network, record, models)
