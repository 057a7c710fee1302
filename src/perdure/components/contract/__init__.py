"""All that a component is written with. `docs/guides/components.md` is the manual.

The built-in components import nothing of Perdure's but this package, `perdure.documents` and
`perdure.errors`, so each could have been written outside it. `toolkit` has helpers that are not
part of the contract itself.
"""

from perdure.components.contract.capabilities import (
    AttachmentReceiver,
    Document,
    Folder,
    ListedFile,
    Mentionable,
    ReplyAnnotator,
    SpendingLimit,
)
from perdure.components.contract.children import Child, depth_left, hand_over
from perdure.components.contract.programs import NestedCallFailed, ProgramContext, run_program
from perdure.components.contract.side_calls import ask_model
from perdure.components.contract.tools import (
    READS,
    USES_STORE,
    ComponentTool,
    OutcomeUnknown,
    ToolError,
    failed_call,
    stored_files,
)
from perdure.core import events
from perdure.core.component import (
    AgentParts,
    Backoff,
    Component,
    Effect,
    Moment,
    NoReply,
    OutOfBudget,
    Runtime,
    Tool,
    ToolRequest,
    Work,
)
from perdure.core.event import Content, ContentErased, Event, Record, Source, Words, stored
from perdure.core.events import Contract, NoteAdded, OutputMode, OutputRejected
from perdure.core.interceptor import CheckedCall, Interceptor, Stage, reason_of
from perdure.core.log import PROJECT, THREAD, KeyTaken, LogInfo, Logs, Match, SourceErased
from perdure.core.machine import fail
from perdure.core.model_settings import ModelSettings
from perdure.core.output import ExpectedOutput, OutputStrategy, PartialAnswer
from perdure.core.provider_tools import ProviderTool
from perdure.core.request import Entry, File, ModelInfo, Prompt, ToolCall, ToolSpec
from perdure.core.spending import Allowance
from perdure.core.thread import Thread
from perdure.core.tool import (
    Approval,
    BadArguments,
    CallRef,
    Condition,
    NestedCalls,
    OnCrash,
    ToolOutcome,
    ToolTraits,
    may_be_nested,
)
from perdure.core.turn import Ask, Exchange, Turn
from perdure.core.usage import Usage
from perdure.core.view import View
from perdure.runtime.children import ChildAbandoned, ChildStarted, ParentRuntime
from perdure.runtime.user_functions import (
    ContextFunction,
    TurnContext,
    UserFunction,
    as_condition,
    result_of,
)
from perdure.store.aggregate import Aggregate, LogName, LogState

__all__ = [
    "PROJECT",
    "READS",
    "THREAD",
    "USES_STORE",
    "AgentParts",
    "Aggregate",
    "Allowance",
    "Approval",
    "Ask",
    "AttachmentReceiver",
    "Backoff",
    "BadArguments",
    "CallRef",
    "CheckedCall",
    "Child",
    "ChildAbandoned",
    "ChildStarted",
    "Component",
    "ComponentTool",
    "Condition",
    "Content",
    "ContentErased",
    "ContextFunction",
    "Contract",
    "Document",
    "Effect",
    "Entry",
    "Event",
    "Exchange",
    "ExpectedOutput",
    "File",
    "Folder",
    "Interceptor",
    "KeyTaken",
    "ListedFile",
    "LogInfo",
    "LogName",
    "LogState",
    "Logs",
    "Match",
    "Mentionable",
    "ModelInfo",
    "ModelSettings",
    "Moment",
    "NestedCallFailed",
    "NestedCalls",
    "NoReply",
    "NoteAdded",
    "OnCrash",
    "OutOfBudget",
    "OutcomeUnknown",
    "OutputMode",
    "OutputRejected",
    "OutputStrategy",
    "ParentRuntime",
    "PartialAnswer",
    "ProgramContext",
    "Prompt",
    "ProviderTool",
    "Record",
    "ReplyAnnotator",
    "Runtime",
    "Source",
    "SourceErased",
    "SpendingLimit",
    "Stage",
    "Thread",
    "Tool",
    "ToolCall",
    "ToolError",
    "ToolOutcome",
    "ToolRequest",
    "ToolSpec",
    "ToolTraits",
    "Turn",
    "TurnContext",
    "Usage",
    "UserFunction",
    "View",
    "Words",
    "Work",
    "as_condition",
    "ask_model",
    "depth_left",
    "events",
    "fail",
    "failed_call",
    "hand_over",
    "may_be_nested",
    "reason_of",
    "result_of",
    "run_program",
    "stored",
    "stored_files",
]
