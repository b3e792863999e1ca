"""A request that kills engines kills two at most, and no bystander suffers."""

import asyncio
import json
import subprocess

import pytest

from tests.harness.forks import through_stand_in
from tests.harness.processes import LIFELINE, SIMULATE, clean_environment
from tests.harness.streams import CHAT, hear
from tests.harness.waiting import eventually
from tests.poison.cast import ASSERT, POISON, Bystanders, deaths, fragile, post, refusal, spread
from tests.resume.asks import chat
from tests.sidecar.talk import HOP

pytestmark = pytest.mark.usefixtures("forked_engines")


@pytest.mark.parametrize(
    ("fault", "stream"),
    [
        (fragile(), False),
        (fragile("crash"), True),
        (fragile(cause=ASSERT, after_tokens=1), True),
        ((*fragile(), "--era", "0.5"), False),
    ],
    ids=["die", "crash", "after-a-token", "stays-up"],
)
async def test_it_kills_two_of_three_whatever_the_client_retries(stage, fault, stream):
    proxy = await stage.run(*fault, "--token-delay", 0.02, replicas=3)
    crowd, client = Bystanders(stage, proxy), stage.openai(proxy, max_retries=5)
    await eventually(lambda: crowd.answered >= 8)

    assert (await refusal(client, **POISON, stream=stream)).code == "request_quarantined"
    reordered = dict(reversed(POISON.items()))
    again = await refusal(client, **reordered, stream=not stream, extra_body={"request_id": "new"})

    assert (again.status_code, again.response.headers["x-should-retry"]) == (422, "false")
    assert again.body["retryable"] is False
    await crowd.stop()
    assert await deaths(proxy) == 2
    assert await proxy.metric("lifeline_quarantined_requests") == 1
    assert "DEADLY" not in await proxy.log_text()


async def test_a_client_cannot_escape_the_quarantine_by_posing_as_a_lifeline(stage):
    proxy = await stage.run(*fragile(), replicas=3)
    client = stage.openai(proxy)
    errors = [await refusal(client, **POISON, extra_headers=HOP) for _ in range(4)]
    assert [error.code for error in errors] == ["engine_dead"] * 2 + ["request_quarantined"] * 2
    assert await deaths(proxy) == 2


async def test_the_header_of_a_lifeline_is_ignored_if_chaining_is_off(stage):
    proxy = await stage.run(*fragile(), replicas=3, access={"allow_chaining": False})
    error = await refusal(stage.openai(proxy), **POISON, extra_headers=HOP)
    assert (error.code, await deaths(proxy)) == ("request_quarantined", 2)
    async with stage.http.get(proxy.url + "/health", headers=HOP) as health:
        assert "engine" not in await health.json()  # Or a Lifeline in front would count on a sidecar.


async def test_copies_sent_after_the_first_death_wait_for_one_trial(stage):
    proxy = await stage.run(*fragile(), "--startup-delay", 0.5)
    client = stage.openai(proxy)
    first = asyncio.ensure_future(refusal(client, **POISON))
    await proxy.await_metric("lifeline_engine_deaths_total", 1)
    first.cancel()
    errors = await asyncio.gather(*(refusal(client, **POISON) for _ in range(4)))
    assert ({error.code for error in errors}, await deaths(proxy)) == ({"request_quarantined"}, 2)


async def test_a_large_image_that_stalls_the_engine_past_its_rpc_timeout(stage):
    timeout = "TimeoutError: No heartbeat received from MQLLMEngine"
    flags = *fragile(cause=timeout), "--era", "0.6", "--keep-alive-on-death", "--token-delay", 0.02
    proxy = await stage.run(*flags, replicas=2)
    story = chat(max_tokens=100, ignore_eos=True)
    expected, begun = await hear(stage.http, proxy, CHAT, story), set()

    async def listen(number, session):
        async def note(events):
            begun.update([number] * (events > 5))

        return await hear(stage.http, proxy, CHAT, story, on_event=note, headers=session)

    bystanders = asyncio.gather(*map(listen, range(4), await spread(proxy, 4)))
    await eventually(lambda: len(begun) == 4)
    error = await refusal(stage.openai(proxy), **POISON)

    assert (error.code, error.body["cause"]) == ("request_quarantined", "engine_rpc_timeout")
    assert await bystanders == [expected] * 4
    await proxy.await_state("ready")
    assert await deaths(proxy) == 2


async def test_one_that_hangs_engines_is_stopped_although_its_client_has_left(stage):
    proxy = await stage.run(*fragile("hang"), replicas=3, health={"stall_after": 0.5, "hung_after": 2})
    client = stage.openai(proxy)
    for session in await proxy.sessions():  # Until an engine has served, a silence may be a compilation.
        await client.chat.completions.create(**chat("Hi", max_tokens=2), extra_headers=session)
    engines = [await proxy.simulator(f"replica-{number}") for number in range(3)]
    poison = asyncio.ensure_future(refusal(client, **POISON))

    async def two_are_hung():
        states = [await engine.stat("state") for engine in engines]
        return states.count("hung") == 2

    await eventually(two_are_hung)
    poison.cancel()
    assert (await refusal(client, **POISON)).code == "request_quarantined"
    await proxy.await_metric("lifeline_engine_deaths_total", 2)


async def test_the_last_replica_is_spared_while_another_restarts(stage):
    proxy = await stage.run(*fragile(cause=ASSERT), "--startup-delay", 0.5, replicas=2)
    error = await refusal(stage.openai(proxy), **POISON)
    assert (error.code, error.body["cause"]) == ("request_quarantined", "device_side_assert")
    changes = [line["state"] for line in await proxy.logs() if line.get("state") in ("ready", "dead")]
    assert changes[2:5] == ["dead", "ready", "dead"]


async def test_an_innocent_suspect_is_not_blamed_for_a_poison_that_arrives_during_its_trial(stage):
    proxy = await stage.run(*fragile(), "--prefill-delay", 0.5)
    client = stage.openai(proxy)
    innocent = asyncio.ensure_future(hear(stage.http, proxy, CHAT, chat()))
    for kill in (proxy.fault("replica-0", "crash"), refusal(client, **POISON)):
        await proxy.await_metric("lifeline_backend_requests_in_flight", 1)
        outcome = await kill
        await proxy.logged("backend dead")

    assert outcome.code == "request_quarantined"
    assert (await innocent).error is None
    assert await proxy.metric("lifeline_quarantined_requests") == 1


@pytest.mark.parametrize(
    "fault",
    [fragile("abort"), fragile(cause="RuntimeError: CUDA error: uncorrectable ECC error encountered")],
    ids=["sigterm", "hardware"],
)
async def test_some_deaths_make_no_suspect(stage, fault):
    proxy = await stage.run(*fault, replicas=3, retry={"max_attempts": 3})
    assert (await refusal(stage.openai(proxy), **POISON)).code == "engine_dead"
    assert await proxy.metric("lifeline_quarantined_requests") == 0


async def test_operators_list_and_release(stage, tmp_path):
    proxy = await stage.run(
        *fragile(), replicas=2, poison={"keep_requests": True}, state_dir=str(tmp_path / "state")
    )
    error = await refusal(stage.openai(proxy), **POISON)

    async def command(*arguments):
        argv = [*LIFELINE, "quarantine", "--admin-url", proxy.admin_url, *arguments]
        return await asyncio.to_thread(
            subprocess.run, argv, capture_output=True, text=True, env=clean_environment(tmp_path)
        )

    [entry] = json.loads((await command("--json")).stdout)["quarantine"]
    name, url = entry["fingerprint"], f"{proxy.admin_url}/admin/v1/quarantine/{entry['fingerprint']}"
    assert name in error.message
    assert name in (await command()).stdout
    assert (entry["request_id"], entry["incident"]) == (error.request_id, error.body["incident"])
    async with stage.http.get(url) as response:
        assert json.loads((await response.json())["request"]) == POISON
    for headers in ({"Origin": "http://localhost:1"}, {"Host": "rebound.invalid"}):
        async with stage.http.delete(url, headers=headers) as response:
            assert response.status == 403
    async with stage.http.get(url.replace(proxy.admin_url, proxy.url)) as response:
        assert response.status == 404

    def saved_verdicts():
        incidents = [json.loads(path.read_text()) for path in tmp_path.glob("state/incidents/*.json")]
        return [suspect["verdict"] for incident in incidents for suspect in incident["suspects"]]

    await eventually(lambda: saved_verdicts() == ["quarantined"] * 2)
    assert (await command("--release", name)).returncode == 0
    assert (await command("--release", name)).returncode == 1
    assert await proxy.metric("lifeline_quarantined_requests") == 0


async def test_quarantine_ends_and_keeps_no_request(stage):
    proxy = await stage.run(*fragile(), replicas=2, poison={"quarantine_for": 3})
    await refusal(stage.openai(proxy), **POISON)
    [line] = await proxy.logged("suspect quarantined")
    async with stage.http.get(f"{proxy.admin_url}/admin/v1/quarantine/{line['fingerprint']}") as response:
        assert (await response.json())["request"] is None
    await proxy.await_metric("lifeline_quarantined_requests", 0)


async def test_a_suspect_that_waits_too_long_goes_untried(stage):
    doomed, survivor = await stage.simulators(2, "--prefill-delay", 2)
    proxy = await stage.serve(doomed, survivor, poison={"max_wait": 0.1})
    await proxy.await_features(2)
    sessions = enumerate(await spread(proxy, 6))
    streams = asyncio.gather(
        *(hear(stage.http, proxy, CHAT, chat(f"Hi {n}"), headers=each) for n, each in sessions)
    )
    await proxy.await_metric("lifeline_backend_requests_in_flight", 6)
    await doomed.fault("crash")
    assert [heard.error for heard in await streams] == [None] * 6
    assert await proxy.metric("lifeline_suspects_total", verdict="untried") == 3


async def test_a_verdict_ends_when_the_engines_command_changes_and_not_at_a_restart(stage):
    def backends(*flags):
        command = through_stand_in([*SIMULATE, *map(str, flags), "--port", "{port}"], 0.1)
        return [{"name": "only", "command": command}]

    proxy = await stage.lifeline("serve", backends=backends(*fragile()))
    assert (await refusal(stage.openai(proxy), **POISON)).code == "request_quarantined"
    await proxy.await_state("ready")
    assert (await post(stage, proxy, POISON))[0] == 422

    await proxy.reconfigure(backends=backends())

    await proxy.await_metric("lifeline_quarantined_requests", 0)
    assert (await post(stage, proxy, POISON))[0] == 200
