"""Leaving a group that the program has not closed."""

import sys
import traceback
from collections.abc import Callable
from multiprocessing.util import Finalize, is_exiting

from ._native import Group

# Seconds for collectives that were started and never waited for.
GRACE = 5.0


def leave_with(owner: object, group: Group, then: Callable[[], None] = lambda: None) -> Callable[[], None]:
    """Leaves `group` once `owner` is collected or the process ends, unless the result has been called."""

    def leave() -> None:
        uncaught = getattr(sys, "last_value", None)
        if uncaught is not None and not hasattr(sys, "ps1") and is_exiting():
            group.abort(traceback.format_exception_only(uncaught)[0].strip())
        group.leave(GRACE)
        then()

    # Like `atexit`, this runs while threads can still take the GIL. It also runs in the children of
    # `multiprocessing`, and never for a parent's groups.
    return Finalize(owner, leave, exitpriority=0).cancel
