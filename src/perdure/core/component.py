"""The contract between the core and a feature.

A component is one feature of an agent, such as memory. It does three things:

1. It keeps state for each thread, which `fold` computes from the thread's log and nothing else.
2. It adds instructions, tools and notes to the *view*: the part of the thread that the model sees.
3. It asks for work. Its hooks do no I/O: they look at a `Moment` and return events, which are
   recorded as they are, or `Effect`s, which the runtime runs.

Hooks are asked again after every change, so a hook goes on returning an effect until that effect's
result is in the log. A crash therefore needs no recovery code: the next process asks again.

Three more terms are used below:

- A *side call* is a model request that a component makes for itself, such as for a summary. It is
  logged, but is no part of the conversation.
- *Follow-up work* is an effect that no turn waits for, such as giving the thread a title.
- An *orderly stop* is a shutdown in which the process can still write to the log, unlike a crash.

To write a component, import these names from `perdure.components` or, for those that it lacks,
`perdure.components.contract`. They are defined here only because the core needs them too.
"""

import math
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from perdure.core import events as ev
from perdure.core.event import Event, Record, Source
from perdure.core.limits import Limits
from perdure.core.log import LogInfo, Logs
from perdure.core.meaning import Embeds
from perdure.core.provider_tools import ProviderTool
from perdure.core.request import ModelInfo, ToolSpec
from perdure.core.spending import Allowance, PeriodLimit
from perdure.core.text import clean
from perdure.core.thread import Thread
from perdure.core.tool import CallRef, Condition, Progress, ToolOutcome, ToolTraits
from perdure.core.turn import Turn

S = TypeVar("S")
T = TypeVar("T")
C = TypeVar("C", bound="Closable")

Scope = Literal["agent", "thread", "both"]

MAX_PROGRESS_CHARS = 500
INLINE_CHARS, MIN_INLINE_CHARS = 8000, 64_000
BETWEEN_TURNS = "between turns:"  # the key of each effect from `between_turns` is given this prefix


class Runtime(Protocol):
    """What an effect may do. Whatever it reads must be logged before the model sees it."""

    @property
    def log(self) -> LogInfo:
        """The thread's own log, as it stood when the runner took it."""

    @property
    def logs(self) -> Logs:
        """The store's logs, for reading and for logs of the component's own."""

    async def record(self, *events: Event) -> None:
        """Commit events to the thread before the effect goes on.

        They stay even if the effect then crashes and runs again. A tool should normally put its
        events in `ToolOutcome.events`, which are committed together with its result or not at all.
        """

    def report_progress(self, progress: Progress) -> None:
        """Show streams how far a call has come. A tool uses `ToolRequest.progress` for this."""

    async def erase(self, sources: Sequence[Source]) -> bool:
        """Blank these events and all that derives from them, and remove their bytes from the disk.

        It returns False if the store kept changing, so that the effect must be run again. Erasing
        in the thread's own log cancels the effect, whose next run then finds nothing left to erase.
        """

    def models(self, component: str) -> Sequence[ModelInfo]:
        """Return a component's own models, or else the agent's, in the order to try them."""

    def secrets(self) -> Sequence[str]:
        """Return the credentials of the turn's models, which must be hidden in any error."""

    async def resolve_model(self, model_id: str) -> None:
        """Set up the model that a message picked, so that `Moment.picked_model` returns it.

        Raises ConfigError if it cannot be used.
        """

    async def call_model(
        self, opened: ev.SideCallOpened, models: Sequence[ModelInfo]
    ) -> ev.ModelReplied | ev.SideCallAbandoned:
        """Make a side call, or return the outcome already recorded under its key.

        Of a `private` call only the usage is recorded, so each needs a key that is new.
        """

    async def turn_context(self, deps: Any = None) -> Any:
        """Return the `TurnContext` of the open turn, or else of the last one.

        Its `deps` are made from `deps`, an `AgentParts.deps`. By default they are those of the
        agent that has the thread.
        """

    async def once_per_turn(self, name: str, make: Callable[[], Awaitable[T]]) -> T:
        """Return the value cached under `name` for this turn, and call `make` if there is none.

        The cache is in memory only, so `make` runs again if another runner continues the turn.
        """

    def keep_open(self, name: str, make: Callable[[], C]) -> C:
        """Return what is kept under `name`. It is closed when the turn ends, waits or moves."""

    def shared(self, key: object, make: Callable[[], C]) -> C:
        """Return a connection or the like, which this agent's threads share while it is running."""

    async def threads_with_follow_ups(self) -> Sequence[LogInfo]:
        """The user's threads whose follow-up work is under way, or is this agent's to do."""

    async def start_follow_ups(self, thread: LogInfo) -> None:
        """Start one of those threads here, unless it already has a runner."""


class Backoff(Struct, frozen=True):
    """Follow-up work failed at position `seq`, and a later runner may retry it from `until_ms`."""

    seq: int
    until_ms: int


class Effect(Struct, frozen=True):
    """Work with I/O. `run` gets a `Runtime`, and returns the events to record.

    It runs at least once, and one `key` never runs twice at the same time.

    Attributes:
        marks: Events to commit before `run` starts, so that after a crash the log shows that it
            may have run.
        interrupted: Events to commit in place of a result if an orderly stop cuts `run` short, so
            that the log can tell that from a crash.
        rest: For follow-up work that has failed, the pause before it may be tried again.
    """

    key: str
    run: Callable[[Runtime], Awaitable[Sequence[Event]]]
    marks: Sequence[Event] = ()
    interrupted: Sequence[Event] = ()
    rest: Backoff | None = None


Work = Sequence[Event | Effect]


class ResultNotSaved(Exception):
    """Raised by an effect that did its work, but could not store its result's files or long text.

    The cause is a store fault or a stop. The runner calls `save`, which stores them and returns the
    events to record, until that succeeds. It does not run the effect again.
    """

    def __init__(self, save: Callable[[Runtime], Awaitable[Sequence[Event]]]) -> None:
        super().__init__("The result is not stored yet.")  # `save` holds it, perhaps unchecked
        self.save = save


class OutOfBudget(Exception):
    """Raised by an effect that may not go on. The turn fails as its budget of `measure` ran out."""

    def __init__(self, measure: str) -> None:
        super().__init__(f"The turn's budget of {measure} ran out.")
        self.measure = measure


class NoReply(Exception):
    """Raised by an effect whose side call was abandoned. The turn fails as if its own request had.

    So it has the same `cause`, and a turn that nobody waits for waits out an outage.
    """

    def __init__(self, cause: str, detail: str) -> None:
        super().__init__(detail)
        self.cause = cause


class Closable(Protocol):
    async def aclose(self) -> None: ...


class ModelChoice(Protocol):
    """A model as a component names it. The runtime resolves it."""

    @property
    def label(self) -> str: ...


class Moment(Struct):
    """All that a hook may base its decision on: the thread, the agent's set-up and the time.

    Attributes:
        models: The agent's models: the default, then the fallbacks.
        picked_model: Returns the model that a message picked in place of the default. It returns
            None if the message picked none, or until `Runtime.resolve_model` has set it up.
        guarded_components: The components with their states, for calling their hooks. One that a
            user wrote is wrapped in `error_boundary.Guarded`. `component_states` unwraps them.
        running: The keys of the turn's effects that are in flight in this process.
        last_startable_seq: The log position of the last message that this runner may start a turn
            for. It is a float because it is `math.inf` in a process that serves every message.
        last_caller_ms: When the latest caller in this process began to wait for the thread, or 0.
            A caller who arrives while the turn waits out an outage has it retried at once.
        interceptors: The interceptors that are in force, by the stage that they check.
        models_by_agent: The models of each agent that the thread can be handed to.
        narrowing: Those of `guarded_components` that have their own `narrow_tools`.
    """

    thread: Thread
    limits: Limits
    models: Sequence[ModelInfo]
    picked_model: Callable[[ev.MessageReceived], ModelInfo | None]
    guarded_components: Sequence[tuple["Component[Any]", Any]]
    now_ms: int
    running: Collection[str]
    last_startable_seq: float
    last_caller_ms: int = 0
    interceptors: Mapping[str, Sequence[Any]] = {}
    models_by_agent: Mapping[str, Sequence[ModelInfo]] = {}
    narrowing: Sequence[tuple["Component[Any]", Any]] = ()

    @property
    def turn(self) -> Turn:
        """The open turn: one that has started and not ended, even if it has failed.

        It raises ValueError between turns, as `thread.open_turn()` does. `thread.turn` is the same
        turn, but None between turns. `thread.active` is also None while the turn is failed.
        """
        return self.thread.open_turn()

    def tool(self, name: str) -> "Tool | None":
        """Return the tool of that name if it is offered now. No other tool may run."""
        return next((tool for tool in self.offered_tools() if tool.spec.name == name), None)

    def component_states(self) -> list[tuple["Component[Any]", Any]]:
        """Return each component itself, without any wrapper, and its state in this thread."""
        # `Guarded` keeps what it wraps as `component`. It imports this module, so it is not named.
        return [
            (getattr(part, "component", part), state) for part, state in self.guarded_components
        ]

    def offered_tools(self) -> list["Tool"]:
        """Return the tools that the next request would offer."""
        tools = [
            tool
            for part, state in self.guarded_components
            for tool in part.offered_tools(state, self)
            if tool.traits.enabled is None or tool.traits.enabled.key in self.thread.enabled
        ]
        for part, state in self.narrowing:
            tools = list(part.narrow_tools(state, self, tools))
        return tools

    def allowance(self) -> Allowance | None:
        """Return what the open turn may still spend under the tightest of its budgets."""
        given = self.turn.message.allowance
        left = given and given.less(self.turn.spent)
        for part, state in self.guarded_components:
            if own := part.remaining_budget(state, self):
                left = left.within(own) if left else own
        return left

    def model(self) -> ModelInfo:
        """Return the model that is in use, or the default if the turn has given up on them all."""
        return (self.usable_models() or self.models)[0]

    def inline_chars(self) -> int:
        """Return the most of a tool's result that its event holds, and that the model can see."""
        return self.limits.max_inline_chars or max(
            MIN_INLINE_CHARS, self.model().scaled(INLINE_CHARS)
        )

    def usable_models(self) -> Sequence[ModelInfo]:
        """Return the models that the open turn has not given up on. The first is in use."""
        turn, own = self.thread.active, self.models_by_agent.get(self.thread.agent, self.models)
        if turn is None:
            return own
        models = self._not_given_up(turn, own) if turn.message.model or turn.attempts.spent else own
        if (settings := turn.settings()) and (room := settings.max_output):
            return [replace(model, reserve=max(model.reserve, room)) for model in models]
        return models

    def _not_given_up(self, turn: Turn, own: Sequence[ModelInfo]) -> list[ModelInfo]:
        given_up_ids = turn.attempts.spent
        picked = self.picked_model(turn.message) or own[0]
        fallbacks = () if picked.own_credentials else own
        return [
            model
            for model in (picked, *(model for model in fallbacks if model.id != picked.id))
            if model.id not in given_up_ids
            and (
                model is picked
                or all(f.hidden or model.settings.takes(f) for f in turn.message.files)
            )
        ]


class ToolRequest(Struct, frozen=True):
    """One run of one tool call, as the tool's `call` method gets it."""

    runtime: Runtime
    moment: Moment
    ref: CallRef
    arguments: dict[str, Any]
    """What the tool's `read_arguments` returned."""
    idempotency_key: str
    start: Callable[[], Awaitable[None]]
    """Records that the call has started. Only a tool with the trait `starts_late` must call it."""
    shows_progress: bool = True

    def progress(
        self, message: str = "", done: float | None = None, total: float | None = None
    ) -> None:
        """Tell the turn's streams how far the call has come. It may be called from any thread.

        No interceptor sees a report, so there is none if one of them checks results.
        """
        report = Progress(
            self.ref, clean(str(message)[:MAX_PROGRESS_CHARS]), _amount(done), _amount(total)
        )
        if self.shows_progress:
            self.runtime.report_progress(report)


def _amount(number: float | None) -> float | None:
    if number is None or not math.isfinite(number := float(number)):
        return None
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


class Tool(Protocol):
    """Anything that a model can call: a Python function, a server's tool or a component's own."""

    @property
    def spec(self) -> ToolSpec:
        """The name, description and parameters that the model is shown."""

    @property
    def traits(self) -> ToolTraits: ...

    def read_arguments(self, arguments: str) -> dict[str, Any]:
        """Check the model's JSON and return its values by name. Raises BadArguments."""

    async def call(self, request: ToolRequest) -> ToolOutcome:
        """Do the work, once any approval has been given. An exception fails the turn."""


class AgentParts(Struct, frozen=True):
    """The agent that a component is being mounted on, as `Component.bind` sees it."""

    components: Sequence["Component[Any]"]
    """All of the agent's components, as they were before `bind`."""
    output: Any
    """The agent's `output=`."""
    make_agent: Callable[[str, str, Sequence["Component[Any]"]], Any]
    """Makes another agent with this one's model, from a name, instructions and components."""
    name: str = ""
    """The agent's name."""
    deps: Any = None
    """The agent's `deps=`, in the form that `Runtime.turn_context` takes."""


class Component(Generic[S]):
    """A feature of an agent. Override the hooks that you need.

    `S` is the component's state in one thread: a mutable Struct, or None if it keeps none.
    """

    name: str
    version: ClassVar[int] = 1
    """Raise it when the fold changes, so that snapshots of the old one are not used."""
    role: ClassVar[Literal["output", "compaction"] | None] = None
    """A job that only one of an agent's components may have.

    Exactly one has "output", and decides when a turn is answered. At most one has "compaction", and
    shortens the view so that it fits the model's context window.
    """
    State: ClassVar[type[Any]] = type(None)

    tools: Sequence[Tool] = ()
    """The tools that it offers, unless `offered_tools` says otherwise."""
    provider_tools: Sequence[ProviderTool] = ()
    """The tools that it asks the model's provider to run."""
    models: Sequence[ModelChoice] = ()
    """The models for its own requests. With none, it uses the agent's."""
    period_limits: Sequence[PeriodLimit] = ()
    """What a user or a tenant may spend across threads. The runtime counts and enforces it."""
    scope: Scope | None = None
    """When it is in force, if threads are handed from one agent to another.

    "agent" means while its own agent has the thread. "thread" means always if the entry agent has
    it, and never if another does. "both" means always on the entry agent, and on another while
    that has the thread. The default is "agent" if it gives tools or instructions, and else "both".
    """

    # These hooks are called once, when an agent is set up.

    def bind(self, agent: AgentParts) -> "Component[Any]":
        """Return the component to mount, which may be a copy that knows about `agent`."""
        return self

    def for_child(self, read_only: bool) -> "Component[Any] | None":
        """Return the component to give a child agent that shares this agent's tools, or None.

        With `read_only`, the returned component must offer no tool that changes anything. By
        default, a component is shared if it has tools and the child is not read-only.
        """
        return self if self.tools and not read_only else None

    def check_models(self, models: Sequence[ModelInfo], own: Sequence[ModelInfo]) -> None:
        """Raise ConfigError if the settings do not suit the agent's `models`, or its `own`."""

    def tool_conditions(self) -> Sequence[Condition]:
        """Return the condition of each tool that it may offer, and that has one."""
        return [tool.traits.enabled for tool in self.tools if tool.traits.enabled]

    def handoff_targets(self) -> Sequence[Any]:
        """Return the specs of the agents to which it may hand a thread."""
        return ()

    def store_embedder(self) -> Embeds | None:
        """Return the embedder for all searches of a store that the agent opens, if it has one."""
        return None

    def duplicates(self, other: "Component[Any]") -> bool:
        """Return whether `other`, of another agent, does the same job, so that one is enough."""
        return self.name == other.name

    # These hooks describe a thread.

    def fold(self, state: S, record: Record, thread: Thread) -> None:
        """Update `state` with `record`. `thread` already includes the record."""

    def instructions(self, state: S, moment: Moment) -> str | None:
        """Return this component's section of the system prompt.

        None keeps the section that the thread's log already has, if any, and "" removes it.
        """
        return None

    def offered_tools(self, state: S, moment: Moment) -> Sequence[Tool]:
        """Return the tools that the model is told of and may call now."""
        return self.tools

    def narrow_tools(self, state: S, moment: Moment, tools: Sequence[Tool]) -> Sequence[Tool]:
        """Return the tools to offer in place of `tools`, which are all the agent's enabled ones."""
        return tools

    def remaining_budget(self, state: S, moment: Moment) -> Allowance | None:
        """Return what the open turn may still spend, or None if this component sets no limit."""
        return None

    # These hooks return the work that is owed.

    def prepare(self, state: S, moment: Moment) -> Work:
        """Return work that the next request must wait for."""
        return ()

    def on_reply(self, state: S, moment: Moment) -> Work:
        """Return work on a reply that has unanswered tool calls, or that may be the answer."""
        return ()

    def between_turns(self, state: S, moment: Moment) -> Work:
        """Return work that the next turn must wait for. It is asked while no turn is under way."""
        return ()

    def follow_up(self, state: S, moment: Moment) -> Sequence[Effect]:
        """Return effects that no turn waits for, and that never change the thread's status."""
        return ()
