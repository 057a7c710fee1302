"""A worker: Procrastinate says which log to look at, and the log says what is owed.

The store enqueues the jobs (`store/postgres/format-1.sql`). A job's lock only saves work: the lease
and its fence decide who runs a thread. So a job may be lost, repeated or cut short with no harm:

- A thread goes on when its job is cancelled. Procrastinate stops at any fault of its connection,
  and is then started afresh, while threads ride out the fault on the store's own connections.
- A sweep removes jobs that are under way with no runner behind them, and wakes whatever is owed
  and has no job. It is no job itself, so no dead worker can hold it up.
- Jobs come in order, so one user's hung threads could hold every slot. A full worker therefore
  gives the scheduler's reserved slots to other users' logs that have waited long, with no job.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterable
from typing import Any, cast

import procrastinate
import psycopg
from procrastinate.exceptions import ConnectorException, ProcrastinateException
from procrastinate.jobs import Job, Status
from procrastinate.manager import JobManager

from perdure.agent.agent import Agent
from perdure.agent.hosting import Hosted, open_engine, spec_of, use_store
from perdure.errors import ConfigError, NotFound, StoreError
from perdure.operations.logs import errors_of
from perdure.project.project import Project
from perdure.project.serving import background_services, served_agent
from perdure.runtime.scheduler import FAULT_PAUSE_MS, RESERVED_FOR_USER, Scheduler
from perdure.store.location import open_store
from perdure.store.postgres.connections import SESSION, explain
from perdure.store.postgres.store import PostgresStore
from perdure.store.sql.db import IN_LIST, ListParam
from perdure.system.clock import now_ms

FETCH_EVERY_S = 0.25  # polling finds timers, and jobs that another job's lock held up
SWEEP_EVERY_S = 1.0
STALLED_S = 1.5  # how long a job may be under way with no runner
RESTART_S = 0.5
OVERDUE_MS = 10_000  # how long a log waits for a free worker before it may take a reserved slot
QUIET_S = 30.0  # between two warnings that the queue is out of reach
QUEUE_LOGGERS = ("procrastinate.utils", "procrastinate.worker", "procrastinate.worker.worker")

# The jobs under way with no runner, and those of them whose runner is known to have died.
_JOBS_WITHOUT_RUNNER = """
    SELECT array_agg(job.id), array_agg(job.id) FILTER (WHERE holder IS NOT NULL)
    FROM procrastinate_jobs AS job LEFT JOIN logs ON logs.id = job.lock
    WHERE job.status = 'doing' AND queue_name = ANY (?::text[])
    AND NOT EXISTS (SELECT FROM live_holders WHERE live_holders.id = holder)"""
# A stalled job is failed and not retried, since a retry raises if a wake-up is already queued.
_FAIL_JOBS = f"""
    SELECT count(procrastinate_finish_job_v1(id, 'failed', true)) FROM (
        SELECT id FROM procrastinate_jobs WHERE id {IN_LIST} AND status = 'doing'
        FOR UPDATE SKIP LOCKED
    ) AS stalled"""
# Deletes the timers of logs that have since had new input. If that input's job was lost,
# `wake_strays` would wait for the timer. Near timers stay, as one may be the pause after a fault.
_DROP_OVERTAKEN = f"""
    DELETE FROM procrastinate_jobs WHERE id = ANY (ARRAY(
        SELECT timer.id FROM logs, LATERAL (
            SELECT id FROM procrastinate_jobs
            WHERE status = 'todo' AND queueing_lock = 'timer ' || logs.id
            AND scheduled_at > clock_timestamp() + interval '{FAULT_PAUSE_MS} ms'
            FOR UPDATE SKIP LOCKED
        ) AS timer WHERE agent = ANY (?::text[]) AND due_ms <= ?
    )) RETURNING id"""

logger = logging.getLogger("perdure")


class _TolerantJobManager(JobManager):
    async def finish_job(self, job: Job, status: Status, delete_job: bool) -> None:
        # If this fails, the sweep has removed the job, or will.
        with contextlib.suppress(ConnectorException):
            await super().finish_job(job, status, delete_job)


class Worker:
    """Runs the owed work of agents, workflows or a project, on one PostgreSQL store.

    It runs up to `threads` threads at once.
    """

    def __init__(self, served: Iterable[Hosted | Project], *, threads: int) -> None:
        self._served: list[tuple[Project | None, Hosted]] = [
            (one, served_agent(one)) if isinstance(one, Project) else (None, one) for one in served
        ]
        self.agents = [agent for _, agent in self._served]
        stores = {spec_of(agent).store for agent in self.agents}
        if len({spec_of(agent).name for agent in self.agents}) < len(self.agents):
            raise ConfigError("Two of the worker's agents have one name. Give each its own.")
        if len(stores) != 1 or not isinstance(url := stores.pop(), str):
            raise ConfigError(
                "A worker's agents need one store in PostgreSQL. Set --store or PERDURE_STORE to a "
                "postgresql:// URL. On SQLite, `perdure serve` does all the work itself."
            )
        self._url = url
        self._threads = threads
        self._schedulers: dict[str, Scheduler] = {}  # by agent
        self._running_jobs = 0
        self._quiet_until = self._next_reserve_s = 0.0
        self.store: PostgresStore
        self.fetching = False  # whether it is connected and taking jobs

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Take jobs within the block. On leaving, each agent drains as its limits say."""
        async with contextlib.AsyncExitStack() as stack:
            self.store = store = cast(PostgresStore, await open_store(self._url))
            stack.push_async_callback(store.close)
            for agent in self.agents:
                stack.callback(use_store, agent, self._url)
                use_store(agent, store)
                engine = await stack.enter_async_context(open_engine(agent))
                await engine.resolve_models()
                store.embedder = store.embedder or engine.spec.mount.embedder
                self._schedulers[engine.spec.name] = engine.scheduler
            await store.work_for([*self._schedulers])
            serving: list[contextlib.AsyncExitStack] = []
            stack.push_async_callback(_close_together, serving)
            for served in self._served:
                serving.append(await self._start_serving(*served))
            await store.work_for([*self._schedulers])
            query = "SELECT array_agg(queue_of(agent)) FROM unnest(?::text[]) AS agent"
            (queues,) = await store.call(query, [*self._schedulers])
            for queue_logger in map(logging.getLogger, QUEUE_LOGGERS):
                queue_logger.addFilter(self._filter_outage)
                stack.callback(queue_logger.removeFilter, self._filter_outage)
            tasks = [asyncio.create_task(work(queues)) for work in (self._fetch, self._sweep)]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    async def _start_serving(
        self, project: Project | None, agent: Hosted
    ) -> contextlib.AsyncExitStack:
        stack = contextlib.AsyncExitStack()
        if project is None:
            await stack.enter_async_context(agent)
        else:
            kinds = await stack.enter_async_context(
                background_services(project, cast(Agent[Any], agent))
            )
            for workflow in kinds:
                engine = await stack.enter_async_context(open_engine(workflow))
                self._schedulers[engine.spec.name] = engine.scheduler
        return stack

    async def _wake(self, log: str) -> None:
        self._running_jobs += 1
        try:
            with contextlib.suppress(NotFound):  # it was erased meanwhile
                info = await self.store.get_log(log)
                if info.due_ms is not None and (
                    again_ms := await self._schedulers[info.agent].run_job(info)
                ):
                    await self._set_timer(log, again_ms)
        finally:
            self._running_jobs -= 1

    async def _set_timer(self, log: str, not_before_ms: int = 0) -> None:
        await self.store.call("SELECT wake_log(?, ?, ?)", log, now_ms(), not_before_ms)

    async def _fetch(self, queues: list[str]) -> None:
        """Take jobs for ever, and reconnect after each fault."""
        while True:
            cause: object = ""  # stays empty if Procrastinate logs the fault and returns
            try:
                await self._fetch_until_fault(queues)
            except (ProcrastinateException, psycopg.Error) as error:
                cause = explain(error.__cause__ or error, self.store.address)
            finally:
                self.fetching = False
            if (task := asyncio.current_task()) and task.cancelling():  # a fault hid the cancel
                raise asyncio.CancelledError
            self._warn(cause)
            await asyncio.sleep(RESTART_S)

    def _warn(self, cause: object) -> None:
        if time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + QUIET_S
            logger.warning("The worker has no job queue, and is connecting again. %s", cause)

    def _filter_outage(self, record: logging.LogRecord) -> bool:
        """Replace Procrastinate's traceback for a lost connection with one short warning."""
        for error in errors_of(record):
            cause = error.__cause__ if isinstance(error, ConnectorException) else None
            if isinstance(cause, psycopg.OperationalError):
                self._warn(explain(cause, self.store.address))
                return False
        return True

    async def _fetch_until_fault(self, queues: list[str]) -> None:
        address = self.store.address

        async def configure(db: psycopg.AsyncConnection[Any]) -> None:
            await db.set_autocommit(True)  # so that a paused worker holds no lock
            await db.execute(SESSION.replace("$1", "%s").encode(), (f'"{address.schema}"',))

        async with await psycopg.AsyncConnection.connect(**cast(Any, address.libpq)):
            pass  # fail at once if the server is down. The pool would retry, ever more slowly
        connector = procrastinate.PsycopgConnector(
            name=logger.name,
            kwargs=address.libpq,
            configure=configure,
            min_size=1,
            max_size=3,
            timeout=2,
        )
        app = procrastinate.App(connector=connector)
        app.job_manager = _TolerantJobManager(connector)
        app.task(name="wake")(self._wake)
        app.task(name="timer")(self._set_timer)
        try:
            await app.open_async()  # `async with` would leave the pool open if cancelled here
            self.fetching = True
            await app.run_worker_async(
                queues=queues,
                concurrency=self._threads,
                fetch_job_polling_interval=FETCH_EVERY_S,
                delete_jobs="always",
                shutdown_graceful_timeout=0,
                install_signal_handlers=False,
            )
        finally:
            await app.close_async()

    async def _sweep(self, queues: list[str]) -> None:
        """Keep removing stalled jobs, and waking the owed logs that have no job."""
        since: dict[int, float] = {}  # when each job was first seen with no runner
        while True:
            try:
                (jobs, dead), now = (
                    await self.store.call(_JOBS_WITHOUT_RUNNER, queues),
                    time.monotonic(),
                )
                since = {job: since.get(job, now) for job in jobs or ()}
                idle = [job for job, seen in since.items() if now - seen > STALLED_S]
                if stalled := {*idle, *(dead or ())}:
                    await self.store.call(_FAIL_JOBS, ListParam(stalled))
                for query in (_DROP_OVERTAKEN, "SELECT wake_strays(?::text[], ?)"):
                    await self.store.call(query, [*self._schedulers], now_ms())
                if self._running_jobs >= self._threads:
                    await self._use_reserve()
            except StoreError as error:
                logger.error("Cannot look for stalled work: %s", error)
            await asyncio.sleep(SWEEP_EVERY_S)

    async def _use_reserve(self) -> None:
        """Start overdue logs of users who have few running. Their jobs will find nothing to do."""
        if time.monotonic() >= self._next_reserve_s:
            self._next_reserve_s = time.monotonic() + OVERDUE_MS / 2000  # a backlog is slow to read
            for agent, scheduler in self._schedulers.items():
                overdue = await self.store.owed(agent, now_ms() - OVERDUE_MS)
                # The first few logs of the user who holds the slots count as reserved too.
                await scheduler.dispatch(overdue, reserve=self._threads + RESERVED_FOR_USER)


async def _close_together(stacks: list[contextlib.AsyncExitStack]) -> None:
    await asyncio.gather(*(stack.aclose() for stack in stacks))
