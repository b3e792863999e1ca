"""What Lifeline does about particular causes."""

import json
from pathlib import Path

import psutil
import pytest

from proxy.config import FallbackSettings
from proxy.control.supervise.fallbacks import with_fallbacks
from proxy.control.supervise.triton import TritonCache
from proxy.engine.command_line import CommandLine
from tests.harness.processes import SIMULATE
from tests.supervise.support import QUICK, await_life, chat, engine_trees, living

PATIENT = {"max_failed_starts": 100}


def armed(**fault):
    return "--fault", json.dumps({"fault": "die", "after_tokens": 0} | fault)


async def engine_process(proxy, backend="replica-0"):
    return psutil.Process(await proxy.engine_pid(backend))


async def test_a_triton_cache_race_restarts_the_engine_and_clears_only_lifelines_own_directory(
    stage, tmp_path
):
    command, users = [*SIMULATE, "--era", "0.5", "--token-delay", "0.002"], tmp_path / "mine"
    users.mkdir()
    backends = [{"command": command, "env": env} for env in ({}, {}, {"TRITON_CACHE_DIR": str(users)})]
    proxy = await stage.lifeline("serve", backends=backends, restart=QUICK)
    caches = [
        Path((await engine_process(proxy, f"replica-{n}")).environ()["TRITON_CACHE_DIR"]) for n in range(3)
    ]
    assert caches[2] == users
    for cache in caches:
        (cache / "kernel").mkdir()
    for name in ("replica-0", "replica-2"):
        await proxy.fault(name, "die", cause="triton_cache_race")
    assert (await chat(proxy))[0] == 200
    for name in ("replica-0", "replica-2"):
        await await_life(proxy, 2, name)
    assert [(cache / "kernel").exists() for cache in caches] == [False, True, True]


def test_a_cache_is_never_shared_or_taken_over(tmp_path):
    foreign = tmp_path / "triton-caches" / "gpu"
    (foreign / "kernel").mkdir(parents=True)
    first, second, homeless = (TritonCache(root, "gpu") for root in (tmp_path, tmp_path, Path("/dev/null")))
    kept, temporary = first.claim(), homeless.claim()
    assert len({foreign, kept, second.claim(), temporary}) == 4
    (kept / "link").symlink_to(foreign)
    assert first.clear()
    assert (foreign / "kernel").exists()
    for cache in (first, second, homeless):
        cache.release()
    assert not temporary.exists()
    assert first.claim() == kept
    first.release()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (armed(cause="triton_compile_failed", probes=True), ["triton_compile_failed", "compiler", "gcc"]),
        (
            ("--era", "0.5", *armed(cause="neuron_block_size", probes=True)),
            ["neuron_block_size", "block-size"],
        ),
        (("--era", "0.5", "--fail-start", "neuron_out_of_memory"), ["device_oom", "Remedy"]),
    ],
    ids=["gcc", "block size", "device memory"],
)
async def test_a_repeated_config_cause_ends_in_failed_and_no_client_meets_the_engine(stage, flags, words):
    proxy = await stage.run(*flags, ready=False, restart=PATIENT)
    status, body = await chat(proxy)
    assert (status, body["error"]["code"], body["error"]["attempts"]) == (503, "engine_failed", [])
    [line] = await proxy.logged("backend failed")
    assert all(word in line["reason"] for word in words), line
    assert len(await proxy.logs("engine started")) == 2
    assert "ready" not in await proxy.history("replica-0")


async def test_a_config_cause_that_only_clients_bring_on_never_ends_in_failed(stage):
    proxy = await stage.run("--exit-delay", "0", restart={"max_failed_starts": 1})
    for life in (2, 3):
        await proxy.fault("replica-0", "die", after_tokens=0, cause="triton_compile_failed")
        assert (await chat(proxy))[0] == 200
        await await_life(proxy, life)
    assert await proxy.metric("lifeline_incidents_total", cause="triton_compile_failed") == 2
    assert "failed" not in await proxy.history("replica-0")


async def test_a_canary_that_proves_nothing_keeps_no_engine_out(stage):
    proxy = await stage.run("--api-key", "right", health={"api_key": "wrong"})
    await proxy.await_output("a canary proved nothing")
    assert (await chat(proxy, headers={"Authorization": "Bearer right"}))[0] == 200


async def test_hanging_ranks_are_killed_and_a_repeat_turns_prefix_caching_off(stage):
    fallback = {"args": "--no-enable-prefix-caching", "env": {"CAUTION": 1}}
    proxy = await stage.run(
        *("--workers", "2", "--ignore-sigterm", "--keep-alive-on-death"),
        *armed(after_tokens=2, needs_prefix_caching=True),
        restart={"fallbacks": {"illegal_memory_access": fallback}},
        poison={"enabled": False},
    )
    old = engine_trees(proxy)
    assert (await chat(proxy))[0] == 200
    assert not living(old)
    assert len(await proxy.logs("engine started")) == 3
    assert len(await proxy.logs("the fallback for illegal_memory_access is in force")) == 1
    assert (await engine_process(proxy)).environ()["CAUTION"] == "1"


def test_a_fallback_removes_flags_with_their_values():
    command = CommandLine(["vllm", "serve", "m", "--a_b", "--c", "-1", "--d=2", "--e", "3"], {})
    command = with_fallbacks(command, [FallbackSettings(remove_args="--a-b --c --d", args="--f 4")], None)
    assert command.argv == ["vllm", "serve", "m", "--e", "3", "--f", "4"]
