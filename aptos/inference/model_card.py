"""A model card in the Hugging Face hub's format. It is published, so it names no patient and no path."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from aptos.base.output_folders import CARD, CARD_MARK, is_users_card
from aptos.base.run import Run
from aptos.metrics.figures import COMPARED, FIGURE_NAMES
from aptos.model.description import ModelDescription
from aptos.utils.errors import pluralize
from aptos.utils.files import write_text

_LIMITS = (
    "This is research software, not a medical device. Do not use it to diagnose or treat anyone.",
    "Expect other figures with another clinic, camera or graders. Measure there, and fit with `aptos calibrate`.",
    "A grade says nothing of other diseases. Trust it only if the photograph's `status` is `ok`.",
    "The terms of the training data and of the starting weights may limit its use.",
)


def _plain(text: str) -> str:
    """A user's text, so that Markdown shows it as it is."""
    return re.sub(r"([\\`*_\[\]<>|#&~$])", r"\\\1", " ".join(text.split()))


def _data(run: Run) -> str:
    clinics = Counter(name or "an unnamed clinic" for name in run.photographs["clinic"])
    return ", ".join(f"{pluralize(number, 'photograph')} from {_plain(name)}" for name, number in clinics.items())


def _recipe(run: Run) -> str:
    config = run.record.config
    training, loss = config["training"], (config.get("loss") or {}).get("type", "the head's own")
    start = "pretrained" if config["arch"]["args"]["pretrained"] else "random"
    rate = config["optimizer"]["args"].get("lr", "its default")
    return (
        f"up to {pluralize(training['epochs'], 'epoch')} in batches of {training['batch_size']} from "
        f"{'an earlier model' if run.record.start else f'{start} weights'}, with {_plain(loss)} loss, "
        f"{_plain(config['optimizer']['type'])} at a learning rate of {rate}, and seed {config['seed']}"
    )


def _network(description: ModelDescription) -> str:
    crop_spec = description.crop_spec
    return (
        f"{_plain(description.backbone)} with {_plain(description.pooling)} pooling and the {_plain(description.head)} "
        f"head, on the {_plain(crop_spec.crop)} crop at {crop_spec.img_size} px"
    )


def _headline(figures: Mapping[str, Any]) -> dict[str, tuple[float, list[float | None]]]:
    """The `COMPARED` figures that are defined, each with its interval."""
    known = {**figures, **figures["referable"]}
    return {name: (known[name], known[f"{name}_ci"]) for name in COMPARED if known[name] is not None}


def _markdown_table(figures: Mapping[str, Any]) -> Iterator[str]:
    yield f"| Clinic | n | {' | '.join(FIGURE_NAMES[name] for name in COMPARED)} |"
    yield "|---" * (2 + len(COMPARED)) + "|"
    for clinic, part in [*figures.get("per_clinic", {}).items(), ("All", figures)]:
        cells = {
            name: f"{value:.3f}" + ("" if low is None else f" ({low:.3f} to {high:.3f})")
            for name, (value, (low, high)) in _headline(part).items()
        }
        yield f"| {_plain(clinic)} | {part['n']:,} | {' | '.join(cells.get(name, 'undefined') for name in COMPARED)} |"


def _measured_on(figures: Mapping[str, Any]) -> str:
    if "per" in figures:
        return f"{figures['per']}s of the clinic that it was calibrated to, each graded by a fit on the other patients"
    if figures["fold_by"] == "clinic":
        return "photographs of clinics that the network which scored them never saw"
    return "held-out photographs of the clinics that it was trained on"


def _front_matter(name: str, figures: Mapping[str, Any] | None) -> str:
    facts: dict[str, Any] = {"library_name": "aptos", "pipeline_tag": "image-classification", "tags": ["fundus"]}
    if figures:
        result = {
            "task": {"type": "image-classification"},
            "dataset": {"type": "held-out", "name": _measured_on(figures)},
            "metrics": [{"type": key, "value": round(value, 4)} for key, (value, _) in _headline(figures).items()],
        }
        facts["model-index"] = [{"name": name, "results": [result]}]
    return f"---\n{yaml.safe_dump(facts, sort_keys=False, width=200)}---"


def write_card(
    folder: Path, name: str, networks: Sequence[tuple[ModelDescription, str]], figures: Mapping[str, Any] | None
) -> None:
    """`networks` has the description and the file of each. A card that a user has taken over is left alone."""
    if is_users_card(path := folder / CARD):
        return
    homes = [Run(Path(file).parent.parent) for _, file in networks]
    runs = list({run.path: run for run in homes if run.exists}.values())
    unknown = [] if all(home.exists for home in homes) else ["- Networks that came without their run do not record it."]
    scale, kinds = networks[0][0].scale, Counter(_network(description) for description, _ in networks)
    grades = ", ".join(f"{grade} {_plain(word)}" for grade, word in enumerate(scale.names))
    results = ["It has not been measured as a whole. Use `aptos evaluate`."]
    if figures:
        results = [f"Measured on {_measured_on(figures)}. Brackets hold 95% intervals.", "", *_markdown_table(figures)]
    notes = [note for run in runs if (run.path / "metrics.json").is_file() for note in run.metrics["notes"]]
    sections = {
        "Data": [*(f"- {_plain(run.record.config['name'])}: {_data(run)}." for run in runs), *unknown],
        "Recipe": [
            *(f"- {pluralize(number, 'network')} of {kind}." for kind, number in kinds.items()),
            *(f"- {_plain(run.record.config['name'])} was trained for {_recipe(run)}." for run in runs),
        ],
        "Figures": results,
        "Limits": [f"- {line}" for line in (*_LIMITS, *map(_plain, dict.fromkeys(notes)))],
    }
    parts = [
        f"{_front_matter(name, figures)}\n{CARD_MARK}\n\n# {_plain(name)}",
        f"It grades photographs of the retina as {grades}, and grade {scale.referable} and up is referable. "
        "Use it with `aptos predict MODEL IMAGES`.",
        *(f"## {heading}\n\n" + "\n".join(lines) for heading, lines in sections.items()),
    ]
    write_text(path, "\n\n".join(parts) + "\n")
