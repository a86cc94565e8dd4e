"""What the launcher shows, and the log file that takes everything else."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from serve_app.errors import SetupError

_STDOUT = 1
_STDERR = 2


class Output:
    """The launcher's terminal, kept apart from the log.

    Inside `with`, this process's stdout and stderr go to the log, and so do its children's.
    """

    def __init__(self, log: Path | None, port: int) -> None:
        self.log: Path | None = None  # without one, everything stays on the terminal
        if log != Path("-"):
            self.log = log or _default_log(port)
        self._stack = ExitStack()

    def __enter__(self) -> "Output":
        try:
            log = self.log and self._stack.enter_context(self.log.expanduser().open("ab"))
        except OSError as error:
            raise SetupError(f"cannot write the log {self.log}: {error.strerror}") from None
        self._out = self._console(_STDOUT)
        self._err = self._console(_STDERR)
        if log:
            for descriptor in (_STDOUT, _STDERR):
                self._stack.enter_context(_redirected(descriptor, log.fileno()))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def say(self, text: str, style: str | None = None) -> None:
        self._out.print(text, style=style)

    def note(self, text: str, style: str | None = None) -> None:
        self._err.print(text, style=style)

    @contextmanager
    def step(self, text: str) -> Iterator[None]:
        """A spinner and a clock on a terminal, and a plain line elsewhere."""
        if not (self._err.is_terminal and self.log):
            self.note(f"{text}...")
            yield
            return
        columns = (
            SpinnerColumn(finished_text="[green]✓"),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
        )
        with Progress(
            *columns, console=self._err, redirect_stdout=False, redirect_stderr=False
        ) as progress:
            task = progress.add_task(text, total=1)
            yield
            progress.advance(task)

    def _console(self, descriptor: int) -> Console:
        file = self._stack.enter_context(os.fdopen(os.dup(descriptor), "w", errors="replace"))
        return _Console(file=file, markup=False, emoji=False, highlight=False, soft_wrap=True)


class _Console(Console):
    """A console that falls silent when its reader has gone, where rich's would exit."""

    def on_broken_pipe(self) -> None:
        """Ctrl-C ends the `tee` of `tokenray serve | tee` too. That must not cut the drain."""
        self.quiet = True
        with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.file.fileno())


@contextmanager
def _redirected(descriptor: int, to: int) -> Iterator[None]:
    stream = sys.stdout if descriptor == _STDOUT else sys.stderr
    stream.flush()
    saved = os.dup(descriptor)
    os.dup2(to, descriptor)
    try:
        yield
    finally:
        with suppress(OSError):  # the log's disk may be full
            stream.flush()
        os.dup2(saved, descriptor)
        os.close(saved)


def _default_log(port: int) -> Path | None:
    """None where it cannot be written, as in a read-only container."""
    state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state")
    log = state / "tokenray" / f"serve-{port}.log"
    with suppress(OSError):
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch(0o600)
        return log
    return None
