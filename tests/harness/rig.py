import asyncio
from collections import defaultdict

from proxy.config import HealthSettings
from tests.harness.cutter import Cutter
from tests.harness.streams import hear


class Rig:
    """Lifeline in front of engines whose streams can be cut anywhere."""

    def __init__(self, stage):
        self.stage, self.cutters, self.legs = stage, [], defaultdict(list)

    async def start(self, *flags, eras=("current",), **settings):
        stage = self.stage
        flags = "--token-delay", 0, "--idle-timeout", 600, *flags
        engines = await asyncio.gather(*(stage.simulator("--era", era, *flags) for era in eras))
        await self.front(*engines, **settings)
        if "--api-key" not in flags and settings.get("resume", {}).get("mode") != "off":
            await self.proxy.await_features(len(self.cutters))
        return self

    async def front(self, *engines, edits=None, **settings):
        self.engine = engines[0]
        for engine in engines if len(engines) > 1 else engines * 2:
            self.cutters.append(await Cutter(engine.url, self.stage.http, self.legs).start())
        self.edit(**edits or {})
        # These engines are up and stay up, so quick probes would only cost CPU in three processes.
        settings["health"] = {"interval": HealthSettings().interval} | settings.get("health", {})
        self.proxy = await self.stage.serve(*self.cutters, **settings)
        return self

    def edit(self, **edits):
        """Makes the engines behave like another release. See Cutter."""
        for cutter in self.cutters:
            vars(cutter).update(edits)

    async def unbroken(self, path, body):
        heard = await hear(self.stage.http, self.engine, path, body)
        assert heard.parts, heard
        assert heard.error is None, heard
        return heard

    async def cut(self, path, body, *cuts, **options):
        return await hear(self.stage.http, self.proxy, path, body, cuts=cuts, **options)

    async def cut_everywhere(self, path, body, events, mode=None):
        turns = asyncio.Semaphore(16)

        async def cut_at(place):
            async with turns:
                return await self.cut(path, body, place, mode=mode)

        return await asyncio.gather(*map(cut_at, range(events)))

    async def assert_exact_at_every_cut(self, path, body, *, by):
        """Returns the unbroken answer."""
        before, expected = await self.resumes(), await self.unbroken(path, body)
        repeated = self.cutters[0].repeats_first_legs
        self.edit(repeats_first_legs=True)  # The answer is the same each time, or nothing here would hold.
        for place, heard in enumerate(await self.cut_everywhere(path, body, len(expected.events))):
            assert heard == expected, (
                f"cut after {place} events\n{heard}\n{expected}\n{self.legs[heard.case]}"
            )
        self.edit(repeats_first_legs=repeated)
        after = await self.resumes()
        assert {method for method in after if after[method] > before[method]} - {"hold"} == {by} - {"hold"}
        assert after[by] > before[by]
        return expected

    async def assert_continued_at_every_cut(self, path, body):
        """Lifeline takes the request for sampled, and so replays nothing. The engine decodes greedily."""
        expected, before = await self.unbroken(path, body | {"temperature": 0}), await self.resumes()
        edit, repeated = self.cutters[0].edit_request, self.cutters[0].repeats_first_legs
        self.edit(
            edit_request=lambda body, leg: edit(body, leg) | {"temperature": 0}, repeats_first_legs=True
        )
        answers = await self.cut_everywhere(path, body | {"temperature": 1}, len(expected.events))
        self.edit(edit_request=edit, repeats_first_legs=repeated)
        for place, heard in enumerate(answers):
            assert heard == expected, (
                f"cut after {place} events\n{heard}\n{expected}\n{self.legs[heard.case]}"
            )
        after = await self.resumes()
        assert after["tokens"] + after["text"] > before["tokens"] + before["text"]
        return expected

    async def outcomes(self, method, outcome):
        return await self.proxy.metric("lifeline_resumes_total", method=method, outcome=outcome)

    async def resumes(self):
        methods = ("tokens", "text", "replay", "hold")
        return {m: await self.outcomes(m, "ok") for m in methods}

    async def close(self):
        for cutter in self.cutters:
            await cutter.close()
