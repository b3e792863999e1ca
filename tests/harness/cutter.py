"""Stands between Lifeline and an engine, and breaks streams at places that the client names.

The header `x-cut: 3,5.5` cuts a request's first stream after three events, and its second inside the sixth.
The engine itself lives on, so one test can try every place.
"""

import asyncio
import json
import random
from collections import defaultdict

from aiohttp import web

_PASSED = ("content-type", "authorization")


class Cutter:
    def __init__(self, engine_url, http, legs=None):
        self.engine_url, self.http = engine_url, http
        self.legs = defaultdict(list) if legs is None else legs  # Each request's bodies, by its `x-case`.
        self.repeats_first_legs = False  # A real engine is too slow to answer anew for every cut.
        self.pause = 0  # Seconds between two pieces of a stream.
        self._first_legs = {}
        self.edit_request = lambda body, leg: body
        self.edit_question = None  # It edits every POST, also those that Lifeline makes up itself.
        self.edit_stream = lambda stream, leg: stream

    async def start(self):
        self._runner = web.ServerRunner(web.Server(self._handle), shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def close(self):
        await self._runner.cleanup()

    async def _handle(self, request):
        body, case, cut = await request.content.read(), request.headers.get("x-case"), None
        if case:
            cuts = [float(place) for place in request.headers.get("x-cut", "").split(",") if place]
            leg = len(self.legs[case])
            cut = cuts[leg] if leg < len(cuts) else None
            self.legs[case].append(json.loads(body))
            body = json.dumps(self.edit_request(json.loads(body), leg))
        if body and self.edit_question:
            body = json.dumps(self.edit_question(json.loads(body)))
        status, content_type, answer = await self._answer(
            request, body, may_repeat=cut is not None and not leg
        )
        if content_type != "text/event-stream" or not case:
            return web.Response(status=status, body=answer, content_type=content_type)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        answer = self.edit_stream(answer, leg)
        sent = answer if cut is None else _up_to(answer, cut)
        try:
            for piece in _pieces(sent, random.Random(case)):
                await response.write(piece)
                await asyncio.sleep(self.pause)
        except ConnectionError:
            return response
        if sent != answer and request.transport:
            request.transport.close()
        return response

    async def _answer(self, request, body, may_repeat):
        if not (may_repeat and self.repeats_first_legs):
            return await self._ask(request, body)
        # Lifeline names each response anew.
        fields = json.loads(body)
        name, key = fields.pop("request_id", ""), json.dumps(fields)
        if key not in self._first_legs:
            self._first_legs[key] = name, asyncio.ensure_future(self._ask(request, body))
        first_name, asked = self._first_legs[key]
        status, content_type, answer = await asked
        return status, content_type, answer.replace(first_name.encode(), name.encode())

    async def _ask(self, request, body):
        headers = {name: request.headers[name] for name in _PASSED if name in request.headers}
        url = self.engine_url + request.path_qs
        async with self.http.request(request.method, url, data=body or None, headers=headers) as reply:
            return reply.status, reply.content_type, await reply.read()


def _up_to(answer, place):
    events = [event + b"\n\n" for event in answer.split(b"\n\n")[:-1]]
    whole = int(place)
    partial = b"".join(events[whole : whole + 1])
    return b"".join(events[:whole]) + partial[: int(len(partial) * (place - whole))]


def _pieces(data, chance):
    start = 0
    while start < len(data):
        size = chance.choice((1, 2, 7, 100, 300, 2000))
        yield data[start : start + size]
        start += size
