"""Decides which backends may take a request: those with its model, or the one with its stored response."""

import re
from difflib import get_close_matches

import msgspec

from proxy.apis.errors import Code, ProxyError, no_such_route
from proxy.apis.failures import EngineError
from proxy.apis.intent import with_model
from proxy.apis.routes import MODELS, REALTIME, REDIRECT, stored_response_in
from proxy.config import Live
from proxy.link.backend import Backend
from proxy.link.directory import Card, Directory
from proxy.link.fleet import Fleet
from proxy.link.pool import Pool
from proxy.policy.state import UP
from proxy.worker.call import Call
from proxy.worker.downstream import JSON, Answer
from proxy.worker.routing.stored import Keeper, StoredResponses

MOST_NAMES_LISTED, LONGEST_ECHO = 50, 200
_NO_SUCH_MODEL = re.compile(r"The model `.*` does not exist", re.DOTALL)


class Router:
    def __init__(self, live: Live, fleet: Fleet, directory: Directory, stored: StoredResponses) -> None:
        self.stored = stored
        self._live = live
        self._fleet = fleet
        self._directory = directory

    async def route(self, call: Call) -> Answer | None:
        """Returns an answer if Lifeline can give it alone. Raises ProxyError."""
        call.find_pool = self._pool
        if call.is_preflight:
            return None
        if call.route is REDIRECT or (call.route is MODELS and call.request.method in ("GET", "HEAD")):
            if call.root and not await self._directory.may_be_root(call.root, call.authorization):
                raise no_such_route()
            return _redirect(call) if call.route is REDIRECT else await self._list_models(call)
        if call.intent.model is not None:
            await self.ask_for(call, call.intent.model)
        if response_id := call.intent.previous_response or stored_response_in(call.request.target):
            call.pinned = await self.stored.find(response_id, call)
            if refusal := call.pool.refusal():
                raise refusal
        return None

    async def ask_for(self, call: Call, name: str) -> None:
        """Raises ProxyError if no backend has that model, and none may turn out to."""
        routing, directory = self._live.settings.routing, self._directory
        model = routing.aliases.get(name, name)
        self._set_model(call, model)
        fallback = routing.fallbacks.get(name) or routing.fallbacks.get(model)
        if fallback and not call.is_hop and call.route is not REALTIME:
            call.fallback = routing.aliases.get(fallback, fallback)
        if directory.pool(model) is not None:
            return
        await directory.refresh(call.authorization_for)
        if directory.pool(model) is not None or directory.is_empty:
            return
        if call.fallback is None and not (routing.forward_unknown or directory.unlisted.backends):
            await self._refuse_unknown(call)
        call.may_go_anywhere = routing.forward_unknown or not directory.unlisted.backends
        call.may_go_anywhere &= call.fallback is None
        if call.fallback is None and not call.may_go_anywhere:
            # Backends that have never answered get `hold.grace` once, and not anew for each wrong name.
            call.waiting_since = directory.silent_since()

    async def may_send(self, call: Call, backend: Backend) -> bool:
        """Checks its root path and its key with that engine. False if it belongs on another.

        Raises ProxyError, and NoReplyError if the engine does not say.
        """
        directory = self._directory
        if call.root and not await directory.has_root(backend, call.root, call.authorization):
            others = [each for each in call.pool.backends if each is not backend and each not in call.unfit]
            if call.first_output_at or await directory.any_has_root(others, call.root, call.authorization):
                return False
            raise no_such_route()
        if call.borrows_keys or call.is_preflight or not call.route.is_left_open:
            return True
        # Another Lifeline guards these routes itself, and may take keys that a question would not carry.
        if backend.sidecar or await directory.accepts(backend, call.authorization):
            return True
        if self._redirects_for_key(call, backend):
            return False
        message = "This route needs the engine's API key. Send it as `Authorization: Bearer KEY`."
        raise ProxyError(Code.UNAUTHORIZED, message)

    def can_fall_back(self, call: Call) -> bool:
        if call.fallback is None or call.pinned or call.first_output_at or not call.is_safe_to_repeat:
            return False
        pool = self._directory.pool(call.fallback)
        return pool is not None and bool(pool.ready())

    def fall_back(self, call: Call) -> None:
        assert call.fallback is not None
        self._set_model(call, call.fallback)
        call.fallback, call.waiting_since, call.free_attempts = None, None, call.attempts
        call.unfit, call.turned_away, call.queued_since = set(), [], None

    async def redirects(self, call: Call, backend: Backend, answer: Answer) -> bool:
        """Whether a refusal only means that the request belongs elsewhere. May raise a better error."""
        if answer.status == 401:
            return self._redirects_for_key(call, backend)
        if answer.status != 404:
            return False
        if not _NO_SUCH_MODEL.match(EngineError.in_body(answer.body).message):
            if isinstance(call.pinned, Keeper) and call.pinned.has_died:
                raise call.pinned.loss()
            return False
        if call.pinned or not call.route.names_model:
            return False
        await self._directory.refresh(call.authorization_for)
        call.unfit.add(backend)
        if not call.may_go_anywhere and any(other not in call.unfit for other in call.pool.backends):
            return True
        await self._refuse_unknown(call)
        return False

    async def explain_absence(self, call: Call) -> None:
        """For a request that no backend took. Raises ProxyError if only silent strangers could have."""
        directory, pool = self._directory, call.pool
        if call.model is None or call.pinned or directory.is_empty or directory.pool(call.model) is not None:
            return
        if not pool.is_recovering() and not any(b.state in UP and b not in call.unfit for b in pool.backends):
            await self._refuse_unknown(call)

    def _redirects_for_key(self, call: Call, backend: Backend) -> bool:
        if call.is_preflight:
            return False
        if call.borrows_keys:
            call.unfit.add(backend)
            if call.unfit.issuperset(call.pool.backends):
                message = "The engine refused Lifeline's key. An operator must correct backends.api_key."
                raise ProxyError(Code.ENGINE_ERROR, message)
            return True
        # An engine that hides its models from this client was only a guess, if another lists the model.
        unlisted = self._directory.unlisted.backends
        if backend not in unlisted or call.unfit.union(unlisted).issuperset(call.pool.backends):
            return False
        call.unfit.update(unlisted)
        return True

    def _pool(self, call: Call) -> Pool:
        if call.pinned is not None:
            return call.pinned
        model = call.model
        if model is None and call.first_output_at is not None and call.backend is not None:
            # The engine chose the model, and no other may finish its answer.
            model = next(iter(self._directory.models_of(call.backend)), None)
        if model is None:
            return self._fleet
        return self._directory.pool(model) or (
            self._fleet if call.may_go_anywhere else self._directory.unlisted
        )

    def _set_model(self, call: Call, model: str) -> None:
        if call.intent.model is not None and model != (call.model or call.intent.model):
            call.request = call.request.with_body(with_model(call.request.body, model))
        call.model = model

    async def _visible_cards(self, call: Call) -> dict[str, Card]:
        """What Lifeline learned with its own key is not shown to a client whom the engine would refuse."""
        among = None if call.borrows_keys else await self._directory.open_to(call.authorization)
        cards = self._directory.cards(among)
        aliases = self._live.settings.routing.aliases
        return cards | {name: cards[to] | {"id": name} for name, to in aliases.items() if to in cards}

    async def _list_models(self, call: Call) -> Answer | None:
        await self._directory.refresh(call.authorization_for)
        if not (cards := await self._visible_cards(call)):
            return None
        return Answer(200, JSON, msgspec.json.encode({"object": "list", "data": list(cards.values())}))

    async def _refuse_unknown(self, call: Call) -> None:
        """Returns only if the client may know of no model. Then the engine must say why."""
        if call.model is None or not (cards := await self._visible_cards(call)):
            return
        asked = call.model[:LONGEST_ECHO]
        names = [name for name in cards if name != call.model]
        if len(names) > MOST_NAMES_LISTED:
            names = get_close_matches(asked, names[:1000], MOST_NAMES_LISTED, 0)
            names.append("and more in /v1/models")
        message = f"The model `{asked}` does not exist. These do: {', '.join(names)}."
        if silent := sum(backend.state not in UP for backend in self._directory.unlisted.backends):
            message += f" The models of {silent} of the backends are unknown, since they have never answered."
        raise ProxyError(Code.MODEL_NOT_FOUND, message)


def _redirect(call: Call) -> Answer:
    """To the same path without its last slashes, as vLLM does."""
    path, mark, query = call.request.target.partition(b"?")
    return Answer(307, [(b"Location", call.root.encode() + path.rstrip(b"/") + mark + query)], b"")
