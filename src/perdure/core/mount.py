"""An agent's components, checked against each other, and a thread's state under them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, Protocol

import msgspec

from perdure.core.component import Component, Scope, Tool
from perdure.core.error_boundary import Guarded, is_built_in
from perdure.core.event import Record, Unknown
from perdure.core.interceptor import Interceptor, Stage
from perdure.core.output import OutputStrategy, TurnDriver
from perdure.core.thread import Thread
from perdure.core.tool import Condition
from perdure.errors import ConfigError, StoreError

FOLD_VERSION = 4  # raise it when `Thread` or its rules change, so that old snapshots are not used


class Specialist(Protocol):
    """An agent to which a thread can be handed. An `AgentSpec` is one."""

    name: str
    mount: "Mount"


class Mount:
    """An agent's components, in the order in which they are asked for work.

    The agent that a thread was started with is its entry agent. The components of every agent that
    handoffs can reach fold the thread too, and `in_force` says which are asked for work.
    """

    def __init__(self, components: Sequence[Component[Any]], agent: str = "") -> None:
        self.agent = agent
        self._original = self  # the mount that `with_inherited` made this one from
        if twice := _repeated(component.name for component in components):
            raise ConfigError(f"The component {twice!r} is mounted twice. Keep one.")
        tools = [tool for component in components for tool in component.tools]
        if twice := _repeated(tool.spec.name for tool in tools):
            raise ConfigError(
                f"Two tools are named {twice!r}. Rename one, for example with @tool(name=...)."
            )
        outputs = [c for c in components if c.role == "output"]
        if len(outputs) != 1 or not isinstance(outputs[0], OutputStrategy):
            names = [component.name for component in outputs]
            raise ConfigError(
                f"Mount exactly one output strategy, such as Output(); this agent has {names}."
            )
        self.output: OutputStrategy[Any] = outputs[0]
        cutters = [c.name for c in components if c.role == "compaction"]
        if len(cutters) > 1:
            raise ConfigError(
                f"Only one component may cut the conversation. Keep one of {cutters}."
            )
        # Compaction goes last, to see the request with all that the others add.
        self.components = sorted(components, key=lambda component: component.role == "compaction")
        self.embedder = next(filter(None, (each.store_embedder() for each in components)), None)
        self.tools: dict[str, Tool] = {tool.spec.name: tool for tool in tools}

    def with_inherited(self, inherited: Sequence[Component[Any]]) -> "Mount":
        """Return a child agent's mount with the components that its parent hands down."""
        own = [part for part in self.components if not any(map(part.duplicates, inherited))]
        mount = Mount([*inherited, *own], self.agent)
        mount._original = self._original
        return mount

    @cached_property
    def specialists(self) -> dict[str, Specialist]:
        """The other agents that handoffs can reach, by name. Raises ConfigError for a wrong one.

        They are looked up on first use, since a handoff may name an agent that is defined later.
        """
        found: dict[str, Specialist] = {}
        mounts = [self]
        for mount in mounts:
            for target in (t for part in mount.components for t in part.handoff_targets()):
                if target.mount is self._original or found.get(target.name) is target:
                    continue
                if target.name == self.agent or target.name in found:
                    raise ConfigError(
                        f"Handoffs lead to two agents named {target.name!r}. Give each its own "
                        "name, as in Agent(name=...)."
                    )
                require_same_output(self.output, target)
                found[target.name] = target
                mounts.append(target.mount)
        for name, parts in [("", self.components), *((n, self._with(s)) for n, s in found.items())]:
            if twice := _repeated(tool.spec.name for part in parts for tool in part.tools):
                raise ConfigError(
                    f"The agent {name or self.agent!r} has two tools named {twice!r}."
                )
        return found

    @cached_property
    def all_components(self) -> list[Component[Any]]:
        """The components of this agent and of its specialists, each once."""
        theirs = (part for one in self.specialists.values() for part in self._with(one))
        return [*{id(part): part for part in (*self.components, *theirs)}.values()]

    @cached_property
    def fingerprint(self) -> str:
        """A text that differs for any two mounts whose snapshots may differ."""
        versions = [f"{component.name}.{component.version}" for component in self.all_components]
        return " ".join([str(FOLD_VERSION), *versions, *self.specialists])

    def checks(self, stage: Stage) -> bool:
        """Return whether this agent, or one that it may hand off to, intercepts that stage."""
        return any(isinstance(p, Interceptor) and stage in p.stages for p in self.all_components)

    def has_agent(self, name: str) -> bool:
        """Return whether `name` is the entry agent's or a specialist's."""
        return name == self.agent or name in self.specialists

    def in_force(self, agent: str) -> Sequence[Component[Any]]:
        """Return the components that are asked for work while `agent` has the thread."""
        specialist = self.specialists.get(agent) if agent else None
        return self._with(specialist) if specialist else self.components

    def _with(self, specialist: Specialist) -> list[Component[Any]]:
        kept = [part for part in self.components if _scope(part) != "agent"]
        theirs = [p for p in specialist.mount.components if not any(map(p.duplicates, kept))]
        parts = [
            *(part for part in theirs if _scope(part) == "agent"),
            *kept,
            *(part for part in theirs if _scope(part) == "both"),
        ]
        return sorted(parts, key=lambda component: component.role == "compaction")


def require_same_output(entry: OutputStrategy[Any], specialist: Specialist) -> None:
    """Raise ConfigError unless the answers that `entry` accepts are those of `specialist`."""
    if not entry.can_answer_for(specialist.mount.output):
        raise ConfigError(
            f"The agent {specialist.name!r} has another output type or validator than the agent "
            "that hands off to it. A thread has one kind of answer, so give both the same output= "
            "and Output(validate=), or use Delegate."
        )


def _scope(component: Component[Any]) -> Scope:
    if component.role:
        return "thread"
    kind = type(component)
    overrides = (kind.instructions, kind.offered_tools) != (
        Component.instructions,
        Component.offered_tools,
    )
    return component.scope or ("agent" if component.tools or overrides else "both")


def _repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


class Fold:
    """The whole state of a thread: the core's part, and each component's."""

    def __init__(self, mount: Mount, snapshot: bytes | None = None) -> None:
        self.mount = mount
        self.thread = Thread()
        components = mount.all_components
        states = [component.State() for component in components]
        if snapshot is not None:
            shape: Any = tuple.__class_getitem__((Thread, *map(type, states)))
            self.thread, *states = msgspec.json.decode(snapshot, type=shape)
        guarded = [part if is_built_in(part) else Guarded(part) for part in components]
        self._all = dict(zip(map(id, components), zip(guarded, states, strict=True), strict=True))
        self.snapshot_head = self.thread.head
        self.read_at = 0  # the log's head before any of it was read: later erasures void this fold
        self._folding = [(c.fold, state) for c, state in self._all.values() if state is not None]
        # These four describe the components in force. A `Moment` shares them, so a handoff
        # changes them in place.
        self.parts: list[tuple[Component[Any], Any]] = []
        self.narrowing: list[tuple[Component[Any], Any]] = []
        self.conditions: list[Condition] = []
        self.interceptors: dict[str, list[Interceptor[Any]]] = {}
        self._choose_components()
        self.driver: tuple[TurnDriver[Any], Any] | None = None
        if isinstance(mount.output, TurnDriver):
            self.driver = (mount.output, self._all[id(mount.output)][1])

    def close(self) -> None:
        """End this fold's use by a runner."""
        if self.driver:
            self.driver[0].close(self.driver[1])

    def _choose_components(self) -> None:
        self._agent = self.thread.agent
        components = self.mount.in_force(self._agent)
        self.parts[:] = [self._all[id(component)] for component in components]
        self.narrowing[:] = [
            self._all[id(component)]
            for component in components
            if type(component).narrow_tools is not Component.narrow_tools
        ]
        self.conditions[:] = [one for part in components for one in part.tool_conditions()]
        self.interceptors.clear()
        for part in components:
            if isinstance(part, Interceptor):
                for stage in part.stages:
                    self.interceptors.setdefault(stage, []).append(part)

    @property
    def broken(self) -> bool:
        """Whether a component's fold has raised, so that this state must not be kept."""
        return any(isinstance(part, Guarded) and part.fold_error for part, _ in self._all.values())

    def apply(self, record: Record) -> None:
        """Update the core's state and then each component's with the next record."""
        event = record.event
        if type(event) is Unknown and not event.skippable:
            raise StoreError(
                f"This thread holds a {event.name} event, which this program does not know. "
                "Upgrade Perdure, or import the component that wrote it."
            )
        self.thread.apply(record)
        for fold, state in self._folding:
            fold(state, record, self.thread)
        if self.thread.agent != self._agent:
            self._choose_components()

    def snapshot(self) -> bytes:
        """Return the whole state as JSON, from which `Fold` can be made again."""
        return msgspec.json.encode([self.thread, *(state for _, state in self._all.values())])
