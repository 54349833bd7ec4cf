"""Takes steps for an agent in another language or process, which calls us instead of its model."""

from runback.proxy.command import run

__all__ = ["run"]
