"""Finding a backbone's tensors in a checkpoint, however the script that saved it nested and named them.

Classifiers, projection heads, decoders and optimiser state are ignored. Names that timm cannot convert, such as those
of torchvision's EfficientNets, do not match: use timm's copy of those weights.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from aptos.utils.tensor_files import Weights

LEAST_SHARE = 0.9  # of the backbone's tensors
_MAX_DEPTH = 64
# Parts of a name that come from torch.compile, FSDP, gradient checkpointing, or a module that was pickled whole.
_WRAPPERS = {"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_modules", "_parameters", "_buffers"}
# Of several copies of a network, the one that its authors go on to use: timm's average, DINO's teacher, MoCo's query.
_PREFERRED = re.compile(r"(?<![a-z])(ema|teacher|encoder_q|base_encoder)(?![a-z])")
_SECOND = re.compile(r"momentum|current_model_state")  # copies that only training uses


def named_tensors(stored: dict[Any, Any]) -> Weights:
    """Every tensor in nested mappings and lists, by its dotted path."""
    found: Weights = {}
    seen: set[int] = set()  # an OmegaConf node points back to its parent
    queue: deque[tuple[list[str], Any]] = deque([([], stored)])
    while queue:
        path, value = queue.popleft()
        if isinstance(value, Tensor):
            found[".".join(part for part in ".".join(path).split(".") if part not in _WRAPPERS)] = value
        elif isinstance(value, dict | list | tuple) and id(value) not in seen and len(path) < _MAX_DEPTH:
            seen.add(id(value))
            items = value.items() if isinstance(value, dict) else enumerate(value)
            queue.extend(([*path, str(key)], inner) for key, inner in items if isinstance(key, str | int))
    return found


@dataclass(frozen=True)
class WeightMatch:
    """How the tensors `offered` under one prefix of a file fit those that a backbone has."""

    wanted: Weights
    offered: Weights
    prefix: str = ""

    @property
    def fitting(self) -> Weights:
        offered = self.offered
        return {
            key: offered[key] for key, own in self.wanted.items() if key in offered and offered[key].shape == own.shape
        }

    @property
    def learnt(self) -> list[str]:
        """The backbone's tensors that count. Counters and indices do not."""
        return [key for key, tensor in self.wanted.items() if tensor.is_floating_point() and tensor.numel()]

    @property
    def missing(self) -> list[str]:
        fitting = self.fitting
        return [key for key in self.learnt if key not in fitting]

    @property
    def share(self) -> float:
        return 1 - len(self.missing) / len(self.learnt)

    def __str__(self) -> str:
        return f"{len(self.learnt) - len(self.missing):,} of {len(self.learnt):,} tensors match"

    @property
    def only_shapes_differ(self) -> bool:
        return bool(self.missing) and all(key in self.offered for key in self.missing)

    def objection(self) -> str | None:
        """Why these are not the backbone's weights. Only its last layers, and a few vectors, may be absent."""
        missing = self.missing
        if clash := next((key for key in missing if key in self.offered), None):
            return f"{clash} has the shape {list(self.offered[clash].shape)}, not {list(self.wanted[clash].shape)}"
        matrices = [key for key in self.learnt if self.wanted[key].ndim > 1]
        absent = [key for key in matrices if key in missing]
        if self.share < LEAST_SHARE or absent != matrices[len(matrices) - len(absent) :]:
            return f"it lacks {(absent or missing)[0]}"
        # All of a ResNet-50 is found in a ResNet-101, but those layers never learnt to work without the others.
        kinds = {re.sub(r"\.\d+\.", ".#.", key) for key in matrices}
        further = [key for key in self.offered if key not in self.wanted and re.sub(r"\.\d+\.", ".#.", key) in kinds]
        if len(further) > 1:
            return f"it is a deeper network, which also has {further[0]}"
        # Likewise, a ResNet is found in an SE-ResNet. Position tables and masks are buffers in one library or another.
        blocks = tuple({found[0] for key in matrices if (found := re.match(r".*\.\d+\.", key))})
        unused = [key for key in self.offered if key not in self.wanted and key.startswith(blocks)]
        learnt = [key for key in unused if re.search(r"(weight|gamma\w*)$", key)]
        return f"its blocks have further layers, such as {learnt[0]}" if len(learnt) > 1 else None


def _groups(tensors: Weights, least: int) -> dict[str, Weights]:
    """The tensors under each prefix that has at least `least`, without that prefix."""
    groups: dict[str, Weights] = defaultdict(dict)
    for key, tensor in tensors.items():
        for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
            groups[key[:start]][key[start:]] = tensor
    return {prefix: group for prefix, group in groups.items() if len(group) >= least}


def _usual_names(group: Weights, wanted: Weights) -> Weights:
    """DINOv2 trains its blocks in chunks, and a fine-tuned MAE has its last norm after the pooling."""
    renamed = {}
    for key, tensor in group.items():
        others = re.sub(r"^blocks\.\d+\.(?=\d+\.)", "blocks.", key), key.replace("fc_norm.", "norm."), f"fc_{key}"
        renamed[next((name for name in (key, *others) if name in wanted), key)] = tensor
    return renamed | {key: tensor for key, tensor in group.items() if key in wanted}


def _readings(
    prefix: str, group: Weights, wanted: Weights, convert: Callable[[Weights], Weights]
) -> Iterator[WeightMatch]:
    yield (plain := WeightMatch(wanted, _usual_names(group, wanted), prefix))
    if plain.missing:  # only then, since some converters also rename what already has timm's names
        with suppress(Exception):  # a converter fails in any way on the tensors of another architecture
            converted = {key: value for key, value in convert(dict(plain.offered)).items() if isinstance(value, Tensor)}
            match = WeightMatch(wanted, _usual_names(converted, wanted), prefix)
            yield match
            yield WeightMatch(wanted, plain.offered | match.fitting, prefix)


def best_match(tensors: Weights, wanted: Weights, convert: Callable[[Weights], Weights]) -> WeightMatch:
    """The part of `tensors` that fills most of `wanted`, as it is or after `convert` has renamed and resampled it."""
    groups = _groups(tensors, least=len(wanted) // 4) or {"": tensors}
    matches = [match for prefix, group in groups.items() for match in _readings(prefix, group, wanted, convert)]

    def rank(match: WeightMatch) -> tuple[float, int, int]:
        return (
            match.share,
            bool(_PREFERRED.search(match.prefix)) - bool(_SECOND.search(match.prefix)),
            len(match.prefix),
        )

    return max(matches, key=rank)
