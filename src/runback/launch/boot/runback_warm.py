"""The program of a preloaded process. `serve` returns only in a fork, which becomes the agent."""

import json
import os
import sys

if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
    del sys.path[0]
borrowed = [place for place in json.loads(sys.argv[1]) if place not in sys.path]
sys.path.extend(borrowed)

from runback.launch.warm.program import note_end, without_our_frames  # noqa: E402
from runback.launch.warm.server import serve  # noqa: E402

program = serve(int(sys.argv[2]), int(sys.argv[3]), sys.argv[4], borrowed)
try:
    program()
except BaseException as error:
    error.__traceback__ = without_our_frames(error.__traceback__)
    note_end(error)
    raise
note_end(None)
