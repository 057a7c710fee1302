"""For testing agents with no network and no key."""

from perdure.testing.scripted import Call, Fail, Request, Say, ScriptedModel

__all__ = ["Call", "Fail", "Request", "Say", "ScriptedModel"]
