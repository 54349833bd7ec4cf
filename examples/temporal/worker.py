"""A Temporal worker that runs the agent in one activity, whose retry resumes the run.

Temporal decides when and where to try again. Runback holds the conversation, so Temporal's history
has only the ticket and the answer.

    temporal server start-dev
    python examples/temporal/worker.py
    temporal workflow execute --type Ticket --task-queue support --input '"Refund order A-17."'
"""

import asyncio
import os
from datetime import timedelta

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.common import RetryPolicy
from temporalio.exceptions import ApplicationError
from temporalio.worker import Worker

# Temporal loads this file again for each workflow, in a sandbox. The agent runs outside it.
with workflow.unsafe.imports_passed_through():
    from support import support

    import runback

SILENCE = timedelta(seconds=4)
"""Temporal treats a worker as dead if it sends no heartbeat for this long."""


@activity.defn
async def answer_ticket(ticket: str) -> str:
    info = activity.info()
    # Every attempt has the same id, and calling an agent under an id that exists resumes that run.
    agent = support.with_options(
        id=f"{info.workflow_run_id}-{info.activity_id}", tags={"workflow": info.workflow_id}
    )
    heart = asyncio.create_task(beat())
    try:
        return await agent(ticket)
    except runback.Diverged as error:
        # The code no longer matches the run. A retry can fix any other error, even `Waiting`.
        raise ApplicationError(str(error), type="Diverged", non_retryable=True) from None
    finally:
        heart.cancel()


async def beat() -> None:
    while True:
        activity.heartbeat()
        await asyncio.sleep(SILENCE.total_seconds() / 4)


@workflow.defn
class Ticket:
    @workflow.run
    async def run(self, ticket: str) -> str:
        return await workflow.execute_activity(
            answer_ticket,
            ticket,
            schedule_to_close_timeout=timedelta(days=1),
            heartbeat_timeout=SILENCE,
            retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=1)),
        )


async def main() -> None:
    client = await Client.connect(os.environ.get("TEMPORAL_ADDRESS", "127.0.0.1:7233"))
    await Worker(client, task_queue="support", workflows=[Ticket], activities=[answer_ticket]).run()


if __name__ == "__main__":
    asyncio.run(main())
