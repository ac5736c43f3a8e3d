"""Deferring SIGINT and SIGTERM until the current step is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


class SignalHandler:
    """`signal_number` is 0 until a signal arrives. A second SIGINT is not deferred."""

    def __init__(self) -> None:
        self.signal_number = 0

    @contextmanager
    def install(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for signal_number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, signal_number, signal.signal(signal_number, self._handle_signal))
            yield

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if self.signal_number == signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = signal_number

    def create_exception(self) -> BaseException:
        return KeyboardInterrupt() if self.signal_number == signal.SIGINT else SystemExit(128 + signal.SIGTERM)
