"""Why a call is not replayed. Each is raised before the call has had any effect, and none reaches the user."""


class NotReplayed(Exception):
    """The call must run the model's own code. The message says why, in words for `summary`."""


class NotYetReplayed(NotReplayed):
    """Too few calls like this one have come for a capture to be worth its time."""


class NotWhole(NotReplayed):
    """No one graph can stand for the module's code, though its blocks may each have a graph."""
