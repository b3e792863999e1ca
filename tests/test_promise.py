"""The main job, end to end."""

import os
import signal

HELLO = {"model": "simulated", "messages": [{"role": "user", "content": "Hello"}], "temperature": 0}


async def test_the_only_engine_is_killed_and_the_next_request_succeeds(stage):
    proxy = await stage.run()
    chat = stage.openai(proxy).chat.completions
    before = await chat.create(**HELLO)
    first_pid = await proxy.engine_pid("replica-0")

    os.kill(first_pid, signal.SIGKILL)
    after = await chat.create(**HELLO)

    assert after.choices[0].message.content == before.choices[0].message.content
    assert await proxy.metric("lifeline_engine_deaths_total") == 1
    assert await proxy.metric("lifeline_engine_restarts_total") == 1
    assert await proxy.states() == {"replica-0": "ready"}
