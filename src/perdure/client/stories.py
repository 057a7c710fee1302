"""The methods of an open store that read, edit and publish a user's stories."""

import secrets
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Any

from perdure.client.scope import UserScope
from perdure.components.stories import story_index
from perdure.components.stories.component import pinned_note
from perdure.components.stories.page import render_page
from perdure.components.stories.refresh import rerun_queries
from perdure.components.stories.story_index import (
    NEW_STORY,
    Author,
    StoryEdit,
    StoryPublished,
    StoryShared,
    StoryViewed,
)
from perdure.core import exact_json
from perdure.core.log import THREAD, HeadMoved
from perdure.core.text import diff
from perdure.documents.results import Querier
from perdure.errors import Conflict, InputError, NotFound
from perdure.system.clock import as_datetime
from perdure.threads import inputs


@dataclass(frozen=True, slots=True)
class Story:
    """One version of a story.

    It is `published` if it is the one that readers get. `view` is the reader's state, which all its
    versions share.
    """

    name: str
    version: int
    text: str
    by: Author
    at: datetime
    published: bool
    view: Any
    link: str | None  # set while it is shared


class UserStories(UserScope):
    """The methods of an open store that deal with stories. The latest version is the draft."""

    async def stories(self, *, user: str | None = None) -> list[Story]:
        """Return the draft of each story, sorted by name.

        Args:
            user: The user whose data this is. The default is the local user.
        """
        found = await story_index.read_stories(self._store, self._owner(user))
        return [_as_story(story, None) for _, story in sorted(found.stories.items())]

    async def story(
        self,
        name: str,
        *,
        version: int | None = None,
        published: bool = False,
        user: str | None = None,
    ) -> Story:
        """Return one version of a story, by default the draft. Raises NotFound if it is missing.

        Args:
            name: The story's name.
            version: The version to return.
            published: Return the version that was published last.
            user: The user whose data this is. The default is the local user.
        """
        story = await self._story(name, user)
        if published and not story.published:
            raise NotFound(f"The story {name!r} has not been published. Publish it first.")
        return _as_story(story, story.published[-1] if published else version)

    async def story_versions(self, name: str, *, user: str | None = None) -> list[Story]:
        """Return every version of a story, oldest first.

        Args:
            name: The story's name.
            user: The user whose data this is. The default is the local user.
        """
        story = await self._story(name, user)
        return [_as_story(story, number) for number in story.versions]

    async def write_story(
        self, name: str, text: str, *, version: int | None = None, user: str | None = None
    ) -> Story:
        """Create a story, or add a version to it, and return the new draft.

        Args:
            name: The story's name.
            text: The story's whole text.
            version: The version that was edited. Raises Conflict if it is no longer the latest.
            user: The user whose data this is. The default is the local user.
        """
        written = await story_index.write(
            self._store,
            self._owner(user),
            StoryEdit(name, version or NEW_STORY, "user"),
            story_index.replace_all(text),
        )
        return await self.story(name, version=written.number, user=user)

    async def restore_story(self, name: str, version: int, *, user: str | None = None) -> Story:
        """Make an earlier version's text the draft, as a new version.

        Args:
            name: The story's name.
            version: The version whose text to restore.
            user: The user whose data this is. The default is the local user.
        """
        story = await self._story(name, user)
        return await self.write_story(
            name, story.version(version).text, version=story.draft.number, user=user
        )

    async def refresh_story(self, name: str, sql: Querier, *, user: str | None = None) -> Story:
        """Run the queries of a story's tables and charts again, and return the draft.

        Args:
            name: The story's name.
            sql: The agent's `SQL` component, which runs the queries.
            user: The user whose data this is. The default is the local user.
        """
        if not isinstance(sql, Querier):
            raise InputError("refresh_story takes the agent's SQL component, to run queries on.")
        owner, draft = self._owner(user), (await self._story(name, user)).draft
        make = partial(rerun_queries, self._store, owner, sql, sources=())
        written = await story_index.write(
            self._store, owner, StoryEdit(name, draft.number, "user"), make
        )
        return await self.story(name, version=written.number, user=user)

    async def publish_story(
        self, name: str, *, version: int | None = None, user: str | None = None
    ) -> Story:
        """Mark a version as the one for readers, and return it.

        Args:
            name: The story's name.
            version: The version to publish. The default is the draft.
            user: The user whose data this is. The default is the local user.
        """
        chosen = (await self._story(name, user)).version(version)
        event = StoryPublished(chosen.number, chosen.name, sources=(chosen.source,))
        await self._store.append(chosen.source.log, [event])
        return await self.story(name, version=chosen.number, user=user)

    async def share_story(
        self, name: str, shared: bool = True, *, user: str | None = None
    ) -> Story:
        """Let a server's users who have the story's `link` read its last published version.

        Args:
            name: The story's name.
            shared: False stops the sharing.
            user: The user whose data this is. The default is the local user.
        """
        story = await self._story(name, user)
        if shared and not story.link:
            published = await self.story(name, published=True, user=user)
            source = story.version(published.version).source
            event = StoryShared(published.name, secrets.token_urlsafe(16), sources=(source,))
            await self._store.append(source.log, [event])
        elif story.shared_at and story.link and not shared:
            # Its only source is the sharing event, so no erasure can remove it and leave the link.
            event = StoryShared(story.draft.name, sources=(story.shared_at,))
            await self._store.append(story.shared_at.log, [event])
        return await self.story(name, user=user)

    async def set_story_view(self, name: str, view: Any, *, user: str | None = None) -> None:
        """Store the reader's state. This adds no version, and the model never sees it.

        Args:
            name: The story's name.
            view: Any JSON, such as the sort orders of tables.
            user: The user whose data this is. The default is the local user.
        """
        draft = (await self._story(name, user)).draft
        event = StoryViewed(draft.name, inputs.checked_json(view, "view"), sources=(draft.source,))
        await self._store.append(draft.source.log, [event])

    async def diff_story(
        self, name: str, old: int | None = None, new: int | None = None, *, user: str | None = None
    ) -> str:
        """Return a unified diff between two versions of a story.

        Args:
            name: The story's name.
            old: The earlier version. The default is the one before `new`.
            new: The later version. The default is the draft.
            user: The user whose data this is. The default is the local user.
        """
        story = await self._story(name, user)
        after = story.version(new)
        before = story.version(max(1, after.number - 1) if old is None else old)
        return diff(before.text, after.text, before.number, after.number)

    async def story_html(
        self, name: str, *, version: int | None = None, user: str | None = None
    ) -> str:
        """Return a story as one self-contained HTML page, with the query behind each result.

        Args:
            name: The story's name.
            version: The version to render. The default is the draft.
            user: The user whose data this is. The default is the local user.
        """
        chosen = (await self._story(name, user)).version(version)
        return await render_page(self._store, self._owner(user), chosen)

    async def thread_from_story(
        self, name: str, *, thread: str | None = None, user: str | None = None
    ) -> str:
        """Start a thread in which the model sees the story, and return the thread's id.

        Args:
            name: The story's name.
            thread: The new thread's id. The default is a random one. Raises Conflict if it is
                taken.
            user: The user whose data this is. The default is the local user.
        """
        draft = (await self._story(name, user)).draft
        id = inputs.new_thread_id() if thread is None else inputs.checked_id(thread, "thread")
        log = await self._store.open_log(THREAD, self._owner(user), id)
        try:
            await self._store.append(log.id, [pinned_note(draft)], expected_head=0)
        except HeadMoved:
            raise Conflict(f"There is a thread {id!r} already. Choose another id.") from None
        return id

    async def _story(self, name: str, user: str | None) -> story_index.StoryHistory:
        return (await story_index.read_stories(self._store, self._owner(user))).find(name)


def _as_story(story: story_index.StoryHistory, number: int | None) -> Story:
    name, number, text, by, at_ms, _ = story.version(number)
    state = (story.published[-1:] == [number], exact_json.loads(story.view), story.link or None)
    return Story(name, number, text, by, as_datetime(at_ms), *state)
