"""Names the files in the temporary folder through which the launcher and the agent's process talk.

`boot/sitecustomize.py` cannot import this module, and repeats the last three names.
"""

SPEC = "spec"
"""The `RunSpec`, from the launcher."""
SCOUT = "scout"
"""From the launcher, if it wants to know which modules the agent imports."""
REPORT = "report"
"""The `RunReport`, from the agent's process as it ends."""
FOUND = "found"
"""Exists once a server has loaded the function whose calls are to be recorded."""
BOOT = "boot.json"
"""What the agent's process needs in order to import Runback."""
STDOUT = "stdout"
"""What the agent has printed. It exists once Runback has attached."""
UNATTACHED = "unattached"
"""Says why Runback could not attach."""
