"""Ctrl-C and SIGTERM as a request that a loop honours at its next safe point."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RESEND_AFTER = 0.05  # seconds, by which a finaliser has usually ended


class Interrupted(KeyboardInterrupt):
    """Work stopped on request. The message says how to go on."""


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that the first signal sets. A second Ctrl-C stops at once."""
    requested = threading.Event()

    def handle(number: int, frame: object) -> None:
        if requested.is_set() and number == signal.SIGINT and "RANK" not in os.environ:  # torchrun repeats signals
            raise KeyboardInterrupt
        requested.set()

    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield requested
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def interruptible() -> Iterator[None]:
    """For a whole program: SIGTERM stops it as Ctrl-C does, so that it cleans up, and neither signal is lost.

    Python drops an exception that is raised inside a finaliser or a weak reference's callback. A KeyboardInterrupt
    that ends so is sent again a moment later.
    """
    timers: list[threading.Timer] = []

    def resend_interrupt(dropped: "sys.UnraisableHookArgs") -> None:
        if not issubclass(dropped.exc_type, KeyboardInterrupt):
            report(dropped)
            return
        # A shell starts its background jobs deaf to SIGINT.
        number = signal.SIGINT if callable(signal.getsignal(signal.SIGINT)) else signal.SIGTERM
        timers.append(threading.Timer(_RESEND_AFTER, signal.pthread_kill, (threading.main_thread().ident, number)))
        timers[-1].start()

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    report, sys.unraisablehook = sys.unraisablehook, resend_interrupt
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
        sys.unraisablehook = report
        signal.signal(signal.SIGTERM, before)
    if timers:  # the work ended before the signal came again
        raise KeyboardInterrupt
