"""Waiting for a condition. The deadline only turns a hang into a failure."""

import asyncio
import time

DEADLINE_S = 60


def until(condition):
    deadline = time.monotonic() + DEADLINE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return value


async def eventually(condition):
    return await asyncio.to_thread(until, condition)


async def forever(*_):
    await asyncio.Event().wait()
