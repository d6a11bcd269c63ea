"""Back ends. The names here are the interface for plug-ins."""

from ..arrays.device import DeviceArray
from .interface import Backend, Setup

__all__ = ["Backend", "DeviceArray", "Setup"]
