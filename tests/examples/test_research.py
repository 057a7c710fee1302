import pytest

from examples import research
from perdure import Workflow, step
from perdure.testing import CrashUnsafe, crash_everywhere, skip_time


async def scenario(pipeline):
    await pipeline.run("otters", id="w")
    for review in ("Say more.", "ok"):
        await pipeline.signal("w", "review", review, signal_id=review)
        await pipeline.run("otters", id="w")
    with skip_time(research.DAY_S):
        return await pipeline.run("otters", id="w")


def outbox(folder):
    mails = [path.read_text("utf-8") for path in folder.glob("outbox/*")]
    assert mails == ["A draft from: Say more."]
    return mails


@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
@pytest.mark.slow(any_store=True)
async def test_no_crash_changes_the_report_or_sends_it_twice(request, monkeypatch, database):
    monkeypatch.delenv("PERDURE_MODEL", raising=False)
    server = request.getfixturevalue("fresh_schema") if database == "postgres" else None
    report = await crash_everywhere(research.build, scenario, observe=outbox, server=server)
    assert len(report.crashes) > 20 and "before StepEnded 1 of workflow 'w'" in report.crashes


async def test_a_step_that_is_not_safe_to_rerun_is_reported():
    async def job(flow):
        await flow.step(step(name="pay")(len), "x")

    with pytest.raises(CrashUnsafe, match="The step pay was cut short"):
        await crash_everywhere(lambda folder: Workflow(job), lambda workflow: workflow.run(id="w"))
