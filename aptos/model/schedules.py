"""Learning-rate schedules. Each is a pure function of the position in the run, so none has state to save."""

import math
from typing import Annotated, NamedTuple

from pydantic import Field

from aptos.base.registry import register, subclasses
from aptos.base.schema import Count, Decay, NonNegative, Positive, Share, StrictModel

Whole = Annotated[int, Field(ge=0)]


class Position(NamedTuple):
    step: int  # from 0, over the whole run
    epoch_steps: int
    epochs: int

    @property
    def epoch(self) -> int:
        """From 0."""
        return self.step // self.epoch_steps

    @property
    def done(self) -> float:
        """The share of the run that lies before this step."""
        return self.step / (self.epoch_steps * self.epochs)


class Schedule(StrictModel):
    """A learning-rate schedule. Its fields are its `args`."""

    def rate(self, lr: float, at: Position) -> float:
        """The learning rate at a step, given the optimiser's `lr`."""
        raise NotImplementedError


SCHEDULES = subclasses("schedule", Schedule)


def _fall(done: float, start: float, final: float) -> float:
    """1 until `start`, then half a cosine wave down to `final`."""
    return final + (1 - final) * (1 + math.cos(math.pi * max(0, done - start) / (1 - start))) / 2


def _logistic_fall(u: float) -> float:
    return 1 / (1 + math.exp(u))


@register("schedule", "constant")
class Constant(Schedule):
    """The optimiser's rate throughout."""

    def rate(self, lr: float, at: Position) -> float:
        return lr


@register("schedule", "flat_cosine")
class FlatCosine(Schedule):
    """A short warm-up, a flat stretch, then a cosine fall."""

    warmup_steps: Whole = 30
    """Steps of linear warm-up; at most a tenth of the run."""
    flat: Decay = 0.3
    """Share of the run before the fall."""
    final: Share = 0.0
    """Last rate, as a share of `lr`."""

    def rate(self, lr: float, at: Position) -> float:
        warmup = max(1, min(self.warmup_steps, at.epoch_steps * at.epochs // 10))
        return lr * min(1, (at.step + 1) / warmup) * _fall(at.done, self.flat, self.final)


@register("schedule", "slow_start")
class SlowStart(Schedule):
    """A long linear rise, then a cosine fall."""

    start: Share = 0.1
    """First rate, as a share of `lr`."""
    peak: Decay = 0.3
    """Share of the run after which `lr` is reached."""
    final: Share = 0.01
    """Last rate, as a share of `lr`."""

    def rate(self, lr: float, at: Position) -> float:
        if at.done < self.peak:
            return lr * (self.start + (1 - self.start) * at.done / self.peak)
        return lr * _fall(at.done, self.peak, self.final)


@register("schedule", "cyclical_decay")
class CyclicalDecay(Schedule):
    """Waves that shrink. The run starts on a crest and ends in a trough."""

    cycles: Count = 3
    """Number of crests."""
    decay: Share = 0.5
    """Height of each crest over the one before."""
    floor: Share = 0.01
    """Rate in the troughs, as a share of `lr`."""

    def rate(self, lr: float, at: Position) -> float:
        waves = at.done * (self.cycles - 0.5)
        return lr * (self.floor + (1 - self.floor) * self.decay**waves * (1 + math.cos(2 * math.pi * waves)) / 2)


@register("schedule", "StepLR")
class StepLR(Schedule):
    """As torch's, stepped once an epoch."""

    step_size: Count
    """Epochs between drops."""
    gamma: Share = 0.1
    """Factor of each drop."""

    def rate(self, lr: float, at: Position) -> float:
        return lr * self.gamma ** (at.epoch // self.step_size)


@register("schedule", "MultiStepLR")
class MultiStepLR(Schedule):
    """As torch's, stepped once an epoch."""

    milestones: list[Whole]
    """Numbers of epochs after which the rate drops."""
    gamma: Share = 0.1
    """Factor of each drop."""

    def rate(self, lr: float, at: Position) -> float:
        return lr * self.gamma ** sum(milestone <= at.epoch for milestone in self.milestones)


@register("schedule", "ExponentialLR")
class ExponentialLR(Schedule):
    """As torch's, stepped once an epoch."""

    gamma: Share
    """Factor per epoch."""

    def rate(self, lr: float, at: Position) -> float:
        return lr * self.gamma**at.epoch


class RateTable(Schedule):
    """A schedule of 2019: an absolute rate for each epoch, whatever the optimiser's. The last one is held."""


@register("schedule", "CosineAnnealingScheduler")
class CosineAnnealingTable(RateTable):
    """The 2019 table: flat, then a fall that is logistic despite the name. Ignores `lr`."""

    start_lr: NonNegative
    """Rate of the flat stretch."""
    start_anneal: Whole
    """Epochs before the fall."""
    n_epochs: Count
    """Length of the table."""

    def rate(self, lr: float, at: Position) -> float:
        epoch, span = min(at.epoch, self.n_epochs - 1), self.n_epochs - self.start_anneal
        if epoch < self.start_anneal:
            return self.start_lr
        return self.start_lr * _logistic_fall((epoch - self.start_anneal - 0.3 * span) / (0.15 * span))


@register("schedule", "WarmupRolloffScheduler")
class WarmupRolloffTable(RateTable):
    """The 2019 table: a linear rise, then a logistic fall. Ignores `lr`."""

    start_lr: NonNegative
    """First rate."""
    peak_lr: NonNegative
    """Highest rate."""
    peak_epoch: Whole
    """Epochs of the rise."""
    final_lr: NonNegative
    """Rate towards which it falls."""
    final_epoch: Count
    """Length of the table."""

    def rate(self, lr: float, at: Position) -> float:
        epoch, span = min(at.epoch, self.final_epoch - 1), self.final_epoch - self.peak_epoch
        if epoch < self.peak_epoch:
            return self.start_lr + (self.peak_lr - self.start_lr) * epoch / max(1, self.peak_epoch - 1)
        fall = _logistic_fall((epoch - self.peak_epoch - 0.5 * span) / (0.1 * span))
        return self.final_lr + (self.peak_lr - self.final_lr) * fall


@register("schedule", "CyclicalDecayScheduler")
class CyclicalDecayTable(RateTable):
    """The 2019 table: a sine wave that shrinks. Ignores `lr`."""

    offset: NonNegative
    """Rate in the troughs."""
    amplitude: NonNegative
    """Height of the wave at first."""
    n_periods: Positive
    """Number of waves."""
    n_epochs: Annotated[int, Field(ge=2)]
    """Length of the table."""
    gamma: Share
    """Factor by which the wave shrinks per epoch."""

    def rate(self, lr: float, at: Position) -> float:
        epoch = min(at.epoch, self.n_epochs - 1)
        wave = 1 + math.sin(2 * math.pi * self.n_periods * epoch / (self.n_epochs - 1))
        return self.offset + self.amplitude / 2 * self.gamma**epoch * wave
