"""The threads that complete a group's futures, and so run their callbacks."""

import functools
import threading
from collections.abc import Callable
from queue import SimpleQueue

Job = Callable[[], None]

# With two, as in Gloo, a callback may wait for the future of a later collective. Those that await their turn are extra.
THREADS = 2


class _Turn(threading.local):
    wait: Callable[[], None] | None = None


_turn = _Turn()


def await_turn() -> None:
    """In a callback, waits for those of earlier futures, so that all ranks' start their collectives in one order."""
    if _turn.wait:
        _turn.wait()


class Completions:
    def __init__(self) -> None:
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._unfinished: list[Job] = []
        self._threads: list[threading.Thread] = []
        self._awaiting_turn = 0
        self._message_threads: list[threading.Thread] = []
        self._changed = threading.Condition()

    def submit(self, job: Job) -> None:
        with self._changed:
            if threading.current_thread() not in self._threads:
                if not self._threads:
                    self._jobs = SimpleQueue()
                    self._add_threads()
                self._unfinished.append(job)
                return self._jobs.put(job)
        # A callback may wait for a future that it has made, as PowerSGD's does.
        job()

    def submit_message(self, job: Job) -> None:
        """Messages end in any order, so each gets a thread."""
        with self._changed:
            self._message_threads = [*filter(threading.Thread.is_alive, self._message_threads), _start(job)]

    def finish(self) -> None:
        """A thread that is still inside PyTorch when the interpreter exits would abort the process."""
        with self._changed:
            threads = [*self._threads, *self._message_threads]
            for _ in self._threads:
                self._jobs.put(None)
            self._threads, self._message_threads = [], []
        # From a callback, the other thread may be waiting for its turn.
        if threading.current_thread() not in threads:
            for thread in threads:
                thread.join()

    def _serve(self, jobs: "SimpleQueue[Job | None]") -> None:
        while job := jobs.get():
            _turn.wait = functools.partial(self._await_earlier, job)
            try:
                job()
            finally:
                with self._changed:
                    self._unfinished.remove(job)
                    self._changed.notify_all()
            _turn.wait = job = None

    def _await_earlier(self, job: Job) -> None:
        with self._changed:
            if self._unfinished[0] is not job:
                self._awaiting_turn += 1
                if self._threads:
                    self._add_threads()
                self._changed.wait_for(lambda: self._unfinished[0] is job)
                self._awaiting_turn -= 1

    def _add_threads(self) -> None:
        while len(self._threads) < THREADS + self._awaiting_turn:
            self._threads.append(_start(functools.partial(self._serve, self._jobs)))


def _start(job: Job) -> threading.Thread:
    thread = threading.Thread(target=job, name="rankwise", daemon=True)
    thread.start()
    return thread
