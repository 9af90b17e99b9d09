"""The error that stops a start-up."""


class SetupError(Exception):
    """The model, flags or machine cannot be served as given. The user sees the message, without a traceback."""
