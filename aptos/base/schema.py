"""Typed settings, and messages that name a wrong key or value by its dotted path."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import pydantic
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from aptos.utils.errors import AptosError, ProblemsError, suggest

MAX_SETTING = 1_000_000  # no setting means anything beyond it, and sums and products of such stay finite

Positive = Annotated[float, Field(gt=0, le=MAX_SETTING)]
NonNegative = Annotated[float, Field(ge=0, le=MAX_SETTING)]
Share = Annotated[float, Field(ge=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Count = Annotated[int, Field(ge=1, le=MAX_SETTING)]
CountOrZero = Annotated[int, Field(ge=0, le=MAX_SETTING)]
Packed = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/=]*$")]


def _fits_float32(rate: float) -> float:
    if rate > 1e30:  # a lower rate that is still far too high is reported as divergence
        raise ValueError("is too large to compute with (a usual learning rate is 0.001)")
    return rate


LearningRate = Annotated[float, Field(ge=0), AfterValidator(_fits_float32)]


def _leaves(annotation: Any) -> list[Any]:
    """What an annotation is made of: its classes, and the values of its literals."""
    parts = get_args(annotation)[:1] if get_origin(annotation) is Annotated else get_args(annotation)
    if get_origin(annotation) is Literal:
        return list(parts)
    return [leaf for part in parts for leaf in _leaves(part)] or [annotation]


class StrictModel(pydantic.BaseModel):
    """Frozen settings that refuse unknown keys. The string under a field is its documentation."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        leaves = _leaves(cls.model_fields[str(info.field_name)].annotation)
        if isinstance(value, bool) and bool not in leaves and (int in leaves or float in leaves):
            raise ValueError("must be a number")
        if isinstance(value, str) and value.lower() in leaves:  # `Circle` is `circle`
            return value.lower()
        return value


class Component(StrictModel):
    """A part that can be swapped: a name from a registry, and the settings of that part."""

    type: str
    args: dict[str, Any] = {}

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"type": value} if isinstance(value, str) else value

    @field_validator("args", mode="before")
    @classmethod
    def _empty(cls, value: Any) -> Any:
        return {} if value is None else value


S = TypeVar("S", bound=StrictModel)


def _sections(annotation: Any) -> list[type[StrictModel]]:
    return [leaf for leaf in _leaves(annotation) if isinstance(leaf, type) and issubclass(leaf, StrictModel)]


def _all_keys(schema: type[StrictModel], prefix: str = "") -> list[str]:
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(prefix + name)
        for inner in _sections(field.annotation):
            keys += _all_keys(inner, f"{prefix}{name}.")
    return keys


def _describe(schema: type[StrictModel], error: ErrorDetails, prefix: Sequence[str]) -> tuple[str, str]:
    """The dotted path of one of pydantic's errors, and what is wrong there."""
    path, owner, annotation = list(prefix), schema, schema
    for part in error["loc"]:
        owner = next(iter(_sections(annotation)), owner)
        if isinstance(part, int):
            path.append(str(part))
        elif _sections(annotation) and part in owner.model_fields:
            path.append(part)
            annotation = owner.model_fields[part].annotation  # type: ignore[assignment]
        # Anything else is an unknown key, or pydantic's name for one side of a union.
    given = error["input"]
    if error["type"] in ("extra_forbidden", "invalid_key"):
        key = str(error["loc"][-1])
        path += [key] if error["type"] == "extra_forbidden" else []
        elsewhere = [name for name in _all_keys(schema) if name.rpartition(".")[2] == key]
        hint = f"Did you mean {elsewhere[0]!r}?" if elsewhere else suggest(key, owner.model_fields)
        return ".".join(path), f"is not a known key. {hint or 'This part takes no settings.'}"
    if error["type"] == "missing":
        return ".".join(path), "is required. Add it."
    if error["type"] == "literal_error":
        names = [leaf for leaf in _leaves(annotation) if isinstance(leaf, str)]
        return ".".join(path), f"cannot be {given!r}. {suggest(given, names)}"
    if error["type"] == "model_type":
        keys = ", ".join(_sections(annotation)[0].model_fields)
        return ".".join(path), f"must be a mapping with keys from: {keys}; got {given!r:.80}."
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
    return ".".join(path), f"{message}." if isinstance(given, dict) else f"{message}, got {given!r:.80}."


def validate(schema: type[S], value: Any, where: object, prefix: Sequence[str] = ()) -> S:
    """`value` as a `schema`, or one error that lists all that is wrong with it. `where` names its file."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        found: dict[str, str] = {}
        for details in error.errors():
            if details["type"] != "default_factory_not_called":
                found.setdefault(*_describe(schema, details, prefix))
        problems = [f"{path} {message}".strip() for path, message in found.items()]
        if len(problems) == 1:
            raise AptosError(f"{where}: {problems[0]}") from None
        raise ProblemsError(f"{where} has {len(problems)} mistakes:", problems) from None
