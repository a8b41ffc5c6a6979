"""What the commands read, and how it is encoded for the networks."""

from .sources import open_source

__all__ = ["open_source"]
