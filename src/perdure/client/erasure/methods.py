"""The methods of an open store that delete and erase a user's data."""

from functools import partial

from perdure.client.erasure import files, runs
from perdure.client.erasure.memories import plan_memory
from perdure.client.erasure.receipt import Forgotten
from perdure.client.erasure.removal import carry_out
from perdure.client.erasure.stories import redact_stories
from perdure.client.erasure.threads import deleting_threads, erasing_threads
from perdure.client.scope import UserScope
from perdure.components.stories.story_index import STORIES
from perdure.core.log import THREAD
from perdure.documents.paths import split_path
from perdure.errors import Conflict, InputError, NotFound
from perdure.store.erasure_plan import ErasurePlan, all_derived
from perdure.threads.inputs import checked_id


class UserErasure(UserScope):
    """The methods of an open store that remove data. None of them can be undone."""

    async def delete_thread(
        self, id: str, *, user: str | None = None, dry_run: bool = False, confirm: str | None = None
    ) -> Forgotten:
        """Remove a thread and its children, bytes included, and keep what was made from it.

        Its forks, files, results, stories and memories stay. `forget` takes those too.

        Args:
            id: The thread's id.
            user: The user whose data this is. The default is the local user.
            dry_run: Return the preview, and remove nothing.
            confirm: A preview's `confirmation`. Raises Conflict if more would go than it named.
        """
        owner = self._owner(user)

        async def planner() -> ErasurePlan:
            plan = ErasurePlan(self._store, owner, deleting_threads(owner), deleting=True)
            await plan.drop([await self._thread_log(owner, id)])
            for run in (await runs.awaiting_runs(plan)).values():
                raise Conflict(
                    f"The workflow run {run!r} awaits this thread, so it was not deleted. Let "
                    "that run go on, or cancel it, first."
                )
            return plan

        return await carry_out(planner, dry_run=dry_run, confirm=confirm)

    async def delete_file(
        self,
        path: str,
        *,
        user: str | None = None,
        dry_run: bool = False,
        confirm: str | None = None,
    ) -> Forgotten:
        """Remove a file or a story in all its versions, and keep what was made from it.

        If the file was attached to a message, that attachment goes too, since it is the same bytes.

        Args:
            path: The file's path, or "stories/NAME".
            user: The user whose data this is. The default is the local user.
            dry_run: Return the preview, and remove nothing.
            confirm: A preview's `confirmation`. Raises Conflict if more would go than it named.
        """
        planner = partial(self._plan_path, self._owner(user), path, deleting=True)
        return await carry_out(planner, dry_run=dry_run, confirm=confirm)

    async def forget(
        self,
        *,
        user: str,
        thread: str | None = None,
        memory: str | None = None,
        path: str | None = None,
        keep_memories: bool = False,
        keep_files: bool = False,
        dry_run: bool = False,
        confirm: str | None = None,
    ) -> Forgotten:
        """Erase a user, or one thread, memory or file of theirs, and follow its content everywhere.

        Args:
            user: The user whose data to erase. With no `thread`, `memory` or `path`, all of it
                goes.
            thread: The id of a thread to erase.
            memory: The id of a memory to erase.
            path: The path of a file or story to erase.
            keep_memories: Keep what was learned in `thread`, with its source cleared.
            keep_files: Keep the files, results and stories that were made in `thread`.
            dry_run: Return the preview, and erase nothing.
            confirm: A preview's `confirmation`. Raises Conflict if more would go than it named.
        """
        store, owner = self._store, self._owner(checked_id(user, "user"))
        keeps = keep_memories or keep_files
        if (thread, memory, path).count(None) < 2 or (keeps and thread is None):
            raise InputError(
                "Name at most one of a thread, a memory and a path, not both or all. Memories and "
                "files can be kept only when a thread is erased."
            )

        async def planner() -> ErasurePlan:
            if memory is not None:
                return await plan_memory(store, owner, memory)
            if path is not None:
                return await self._plan_path(owner, path, deleting=False)
            if thread is None:
                plan = ErasurePlan(store, owner, all_derived)
                await plan.drop(None)
                return plan
            rule = erasing_threads(keep_memories=keep_memories, keep_files=keep_files)
            plan = ErasurePlan(store, owner, rule)
            await plan.drop([await self._thread_log(owner, thread)])
            if not keep_files:
                await redact_stories(plan)
            return plan

        return await carry_out(planner, dry_run=dry_run, confirm=confirm)

    async def erasure_is_unfinished(self) -> bool:
        """Return whether bytes of removed data may still be in the store's files.

        No query can reach them, and each process with the store open keeps trying to remove them.
        """
        return await self._store.scrub_is_owed()

    async def _plan_path(self, owner: str, path: str, *, deleting: bool) -> ErasurePlan:
        rule = files.same_bytes if deleting else files.exactly_derived
        plan = ErasurePlan(self._store, owner, rule, deleting=deleting)
        if split_path(path)[0] == STORIES:
            await files.remove_story(plan, path)
        else:
            await files.remove_file(plan, path)
            if not deleting:
                await redact_stories(plan)
        return plan

    async def _thread_log(self, owner: str, thread: str) -> str:
        log = await self._store.find_log(THREAD, owner, checked_id(thread, "thread"))
        if log is None:
            raise NotFound(
                f"User {owner!r} has no thread {thread!r}. `perdure threads` lists them. "
                "For another user's, give --user, or user= in Python."
            )
        return log.id
