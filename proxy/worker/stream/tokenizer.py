"""An engine's tokenizer."""

from proxy.apis.client_json import write_value
from proxy.apis.codec import Post
from proxy.apis.failures import MismatchError, parse_object
from proxy.apis.parsed_request import Document


class Tokenizer:
    def __init__(self, post: Post) -> None:
        self._post = post

    async def tokenize(self, fields: Document) -> list[int]:
        reply = await self._post("/tokenize", {name: write_value(value) for name, value in fields.items()})
        match parse_object(reply):
            case {"tokens": list(tokens)}:
                return tokens
        raise MismatchError("/tokenize gave no tokens", engine_refused=True)

    async def detokenize(self, ids: list[int]) -> str:
        match parse_object(await self._post("/detokenize", {"tokens": ids})):
            case {"prompt": str(text)}:
                return text
        raise MismatchError("/detokenize gave no text", engine_refused=True)
