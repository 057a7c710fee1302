"""Which models may be used."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase

from perdure.errors import ConfigError
from perdure.models.model import Model, Models, as_models

HOST_VARIABLE = "PERDURE_ALLOWED_MODELS"


class Policy:
    """`Agent(Policy(["anthropic:*", "openai:gpt-5*"], default="anthropic:claude-sonnet-4-5"))`.

    `allow` holds names or patterns. `default` is a model, or a list with its fallbacks. `a & b`
    allows what both do, and has the default of `a`, or else that of `b`.
    """

    def __init__(self, allow: str | Iterable[str] = "*", *, default: Models | None = None) -> None:
        patterns = [allow] if isinstance(allow, str) else list(allow)
        if not all(isinstance(pattern, str) for pattern in patterns):
            raise ConfigError('A policy allows names or patterns, as in Policy(["anthropic:*"]).')
        self._rules = [("the policy", tuple(pattern.strip() for pattern in patterns))]
        self._default = [] if default is None else as_models(default)

    def __and__(self, other: "Policy") -> "Policy":
        both = Policy(default=self._default or other._default or None)
        both._rules = self._rules + other._rules
        return both

    def allows(self, model: str | Model) -> bool:
        return not self._refusal(as_models(model)[0].label)

    def _named(self) -> list[str]:
        """The allowed models that are spelled out, and not only matched by a pattern."""
        names = (name for _, rule in self._rules for name in rule if not set("*?[") & set(name))
        return [name for name in names if not self._refusal(name)]

    def _refusal(self, label: str) -> str:
        for owner, patterns in self._rules:
            if not any(fnmatchcase(label, pattern) for pattern in patterns):
                return (
                    f"{label} is forbidden by {owner}, which allows "
                    f"{', '.join(patterns) or 'nothing'}. Use such a model, or allow it there."
                )
        return ""

    def _require(self, model: Model) -> None:
        if refusal := self._refusal(model.label):
            raise ConfigError(refusal)

    def _permitted(self, models: list[Model]) -> list[Model]:
        """The first must be allowed. Fallbacks that are not are left out."""
        if models:
            self._require(models[0])
        return [model for model in models if self.allows(model)]


def in_force(given: Models | Policy) -> Policy:
    """An agent's policy within that of the host, which the environment sets."""
    policy = given if isinstance(given, Policy) else Policy(default=given)
    host = Policy(default=None if policy._default else os.environ.get("PERDURE_MODEL") or None)
    if allowed := os.environ.get(HOST_VARIABLE):
        host._rules = [(HOST_VARIABLE, tuple(allowed.replace(",", " ").split()))]
    policy &= host
    if not policy._default:
        raise ConfigError("The policy names no default model. Pass default=, or set PERDURE_MODEL.")
    policy._default = policy._permitted(policy._default)
    return policy
