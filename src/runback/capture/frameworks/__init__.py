"""One adapter for each framework. `capture/framework_api/tools.py` says how to write one."""
