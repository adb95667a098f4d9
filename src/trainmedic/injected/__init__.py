"""All that runs inside the job's own interpreter.

This folder goes on the job's PYTHONPATH, so it holds only `sitecustomize` and one private package.
Both run on Python 3.8 or later, and import only the standard library.
"""

from pathlib import Path

DIRECTORY = str(Path(__file__).parent)
SUPERVISOR_VARIABLE = "TRAINMEDIC_SUPERVISOR"
PIPE_VARIABLE = "TRAINMEDIC_PIPE"
