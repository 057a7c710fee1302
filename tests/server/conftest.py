import asyncio

import pytest
from kit.web import running


@pytest.fixture
async def host(make):
    """`await host(script, tools=...)` serves an agent. `app` holds the options of `App`."""
    done, tasks = asyncio.Event(), []

    async def host(model, app=None, **options):
        started = asyncio.get_running_loop().create_future()

        async def hold():
            async with running(make(model, **options), **app or {}) as site:
                started.set_result(site)
                await done.wait()

        tasks.append(asyncio.create_task(hold()))
        await asyncio.wait([started, tasks[-1]], return_when=asyncio.FIRST_COMPLETED)
        return await (started if started.done() else tasks[-1])

    yield host
    done.set()
    await asyncio.gather(*tasks)
