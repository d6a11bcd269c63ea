"""The tracker: it introduces the workers of a job to each other, and hands out their ranks."""

from .service import Tracker

__all__ = ["Tracker"]
