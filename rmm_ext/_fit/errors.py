"""The failure that keeps fit from running a job at all."""


class FitError(Exception):
    """Its message names the cause and the cure."""
