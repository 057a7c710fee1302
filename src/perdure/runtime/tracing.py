"""Whether to trace. A program that has set up no tracer provider pays for nothing more."""

import sys
from collections.abc import Callable
from contextvars import Context
from typing import TYPE_CHECKING

from perdure.core.log import LogInfo

if TYPE_CHECKING:
    from perdure.runtime.spans import Spans


def spans(log: LogInfo, caller: Callable[[int], Context | None]) -> "Spans | None":
    # Whoever has set a provider has imported this. Another thread may be half-way through it.
    trace = sys.modules.get("opentelemetry.trace")
    if trace is None or not hasattr(trace, "get_tracer_provider"):
        return None
    provider = trace.get_tracer_provider()
    if isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider):
        return None
    from perdure.runtime.spans import Spans

    return Spans(provider.get_tracer("perdure"), log, caller)
