"""Reading the input of an import: checking it, and sorting its messages into threads."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from perdure.client.transfer import chat_apps, langchain, mem0
from perdure.client.transfer.archive import Archive, Derivation, EventHeader, EventRow, converted
from perdure.client.transfer.links import Links, links_of
from perdure.client.transfer.log_ids import infer_derivations
from perdure.client.transfer.outline import Outline
from perdure.client.transfer.rows import Json, MessageRow, bad_line, read_id, read_row
from perdure.client.transfer.sources import Rows, numbered_rows, parsed_row
from perdure.client.transfer.spool import Spool
from perdure.core.log import THREAD
from perdure.errors import InputError
from perdure.threads.inputs import checked_id

GRAPH_RELATIONS = "relations of Mem0's graph"
MAX_REASONS = 20  # so that a file with many unknown types gets a short report


@dataclass(slots=True)
class IncomingMessage:
    """A message, and the results of its calls by their index."""

    row: MessageRow
    results: dict[int, MessageRow] = field(default_factory=dict)


@dataclass(slots=True)
class IncomingThread:
    """One thread of the input, with each tool result matched to its call."""

    name: str
    agent: str = ""
    messages: list[IncomingMessage] = field(default_factory=list)
    _open_calls: dict[str, list[tuple[IncomingMessage, int]]] = field(default_factory=dict)
    _early_results: dict[str, list[MessageRow]] = field(default_factory=dict)  # by call id

    def add(self, row: MessageRow) -> None:
        if row.message.role == "tool":
            self._add_result(row)
            return
        message = IncomingMessage(row)
        self.messages.append(message)
        # Ids get reused, so a result goes to the newest reply, and there to the first such call.
        for index, call in reversed([*enumerate(row.message.calls)]):
            self._open_calls.setdefault(call.id, []).append((message, index))
        for call in row.message.calls:
            if self._early_results.get(call.id):
                self._add_result(self._early_results[call.id].pop(0))

    def unmatched_results(self) -> list[MessageRow]:
        return [row for rows in self._early_results.values() for row in rows]

    def _add_result(self, row: MessageRow) -> None:
        call_id = row.call_id or self._next_call()
        if self._open_calls.get(call_id):
            message, index = self._open_calls[call_id].pop()
            message.results[index] = row
        else:
            self._early_results.setdefault(call_id, []).append(row)

    def _next_call(self) -> str:
        for last in self.messages[-1:]:
            for index, call in enumerate(last.row.message.calls):
                if index not in last.results:
                    return call.id
        return ""


class Input:
    """The checked input of one import. Use it in a `with` block, which frees its temporary file.

    Attributes:
        threads: Its messages.
        archive: Its memories, files, results and stories.
        memories: The memories that come from Mem0.
        left_out: How much of it is not imported, by the reason.
        links: What each of all those was made from.
        private: The names of the threads that other threads may not search.
        spool: The bytes of its attachments, files and results.
    """

    def __init__(self) -> None:
        self.spool = Spool()
        self.archive = Archive(self.spool)
        self.threads: list[IncomingThread] = []
        self.memories: list[mem0.IncomingMemory] = []
        self.left_out: Counter[str] = Counter()
        self.links: Links = {}
        self.private: set[str] = set()
        self._has_records = False
        self._outlines: dict[str, Outline] = {}
        self._derivations: list[Derivation] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.spool.close()

    def read(self, source: Rows, agent: str | None) -> None:
        """Read and check all of `source`. This blocks, and raises InputError for a bad line."""
        chosen = None if agent is None else checked_id(agent, "agent")
        threads: dict[str, IncomingThread] = {}
        for unit, line, item in numbered_rows(source, self.left_out):
            try:
                for message in self._messages_in(line, parsed_row(item)):
                    self._add_message(threads, line, message, chosen)
            except InputError as error:
                raise bad_line(line, error, unit) from None
            except RecursionError:
                raise bad_line(line, "It is nested too deeply. Flatten it.", unit) from None
        self.threads = [*threads.values()]
        if +self.left_out and not (threads or self.memories or self._has_records):
            raise InputError(
                "Nothing was imported, because no row is a message or a memory. Give each message "
                f'a "thread" and a "role".\n{report(self.left_out)}'
            )
        if unmatched := [row.line for thread in self.threads for row in thread.unmatched_results()]:
            raise bad_line(
                min(unmatched),
                'The result answers no call of its thread. Correct its "tool_call_id", add the '
                "assistant message that made the call, or remove the line.",
            )
        self.archive.check()
        messages = {name: [m.row.message for m in t.messages] for name, t in threads.items()}
        derivations = self._derivations or infer_derivations(self.archive, self._outlines)
        self.links = links_of(self.archive, self._outlines, messages, derivations)
        self.private = {name for name, outline in self._outlines.items() if outline.is_private}

    def _messages_in(self, line: int, row: Json | None) -> Iterator[Json]:
        """Yield the Chat Completions messages that a row is or holds, and take in all else."""
        if row is None:
            return
        if "role" in row and not isinstance(row.get("memory"), str):
            yield row
        elif "mapping" in row:
            yield from chat_apps.chatgpt_rows(row, self.left_out)
        elif "chat_messages" in row:
            yield from chat_apps.claude_rows(row, self.left_out)
        elif isinstance(row.get("memory"), str) and "thread" not in row:
            self.memories.append(mem0.read_memory(row))
        elif isinstance(results := row.get("results"), list) and "type" not in row:
            self.memories += map(mem0.read_memory, results)
            if isinstance(relations := row.get("relations"), list):
                self.left_out[GRAPH_RELATIONS] += len(relations)
        elif "role" in row or "type" not in row:
            yield row
        elif str(row["type"]) in langchain.ROLES:
            yield langchain.chat_row(row, self.left_out)
        elif self._add_record(line, row):
            self._has_records = True
        else:
            is_few = len(self.left_out) < MAX_REASONS
            kind = f"the type {str(row['type'])[:40]!r}" if is_few else "another type"
            self.left_out[f'rows with {kind} and no "role"'] += 1

    def _add_message(
        self, threads: dict[str, IncomingThread], line: int, row: Json, agent: str | None
    ) -> None:
        if (name := read_id(row, "thread")) is None:
            raise InputError('"thread" is missing. Give every message its thread\'s id.')
        thread = threads.get(name) or threads.setdefault(name, IncomingThread(name))
        named = agent or read_id(row, "agent") or thread.agent
        if thread.agent not in ("", named):
            raise InputError(f"Its thread already has the agent {thread.agent!r}. Name one.")
        thread.agent = named
        thread.add(read_row(line, row, self.spool))

    def _add_record(self, line: int, row: Json) -> bool:
        """Take a row of a full export that is no message. Return False if it is not one."""
        if row["type"] == "event" and "log" in row:
            given = converted(row, EventRow)
            header = converted(given.event, EventHeader)
            if given.log == THREAD:
                self._outlines.setdefault(given.name, Outline()).add(header, given.event)
            else:
                self.archive.add_event(line, given, header)
        elif row["type"] == "object" and "sha256" in row:
            self.archive.add_object(row)
        elif row["type"] == "memory" and "history" in row:
            self.archive.add_memory(line, row)
        elif row["type"] == "derivation":
            self._derivations.append(converted(row, Derivation))
        else:
            return False
        return True


def report(left_out: Mapping[str, int]) -> str:
    """Return a line for each reason why some of an input was not imported."""
    return "\n".join(f"Left out {count:,}: {why}." for why, count in left_out.items() if count)
