"""A worker process: `python -m bench.worker KIND SETTINGS`. Only the supervisor starts it.

Jobs arrive as lines of JSON on its input, and it answers with marked lines on its output.
"""

import faulthandler
import gc
import importlib
import json
import os
import sys
import traceback

from bench.processes import MARK

_MANY_MODULES = 200


class Channel:
    """Holds its own copies of the standard streams, which pytest and others redirect."""

    def __init__(self):
        self._input, self._output = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def send(self, **message):
        sys.stdout.flush()
        self._output.write(f"\n{MARK}{json.dumps(message)}\n")
        self._output.flush()

    def receive(self):
        line = self._input.readline()
        if not line:  # the supervisor has gone
            os._exit(0)
        return json.loads(line)

    def wait_for_turn(self):
        """Returns when every other worker is paused. They stay so until this job ends."""
        self.send(ready=True)
        self.receive()

    def serve(self, perform):
        """Answer each job with `perform(task, arguments)`, for ever."""
        from bench import measure

        self.send(started=os.getpgrp())
        frozen_modules = 0
        while True:
            if len(sys.modules) > frozen_modules + _MANY_MODULES:
                gc.freeze()  # what imports leave behind would slow down every collection
                frozen_modules = len(sys.modules)
            job = self.receive()
            outcome = _attempt(perform, job)
            self.send(outcome=outcome, poisoned=not measure.recover())


def _attempt(perform, job):
    from bench import measure
    from bench.trial import Missing

    try:
        outcome = perform(job["task"], job["arguments"])
        if "failed" not in outcome:
            measure.clock()  # a kernel's fault shows only at the next synchronisation
    except Missing as reason:
        return {"missing": str(reason)}
    except Exception as error:
        traceback.print_exc()
        return {"failed": measure.describe(error)}
    return outcome


def main(kind, settings):
    channel = Channel()
    faulthandler.enable()
    if kind == "tasks":
        from bench.tasks import Tasks as Server
    else:
        from bench.testing import Tests as Server
    for module in settings["plugins"]:
        importlib.import_module(module)
    Server(channel, kind, settings).serve()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
