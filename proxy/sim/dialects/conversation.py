"""Turns a conversation into a prompt and a job. Chat, Messages, Responses and /tokenize all come here."""

import json
import zlib
from typing import Annotated, Any

import msgspec

from proxy.sim.dialects.params import Params, build_job, encode_prompt
from proxy.sim.eras import Era, Json
from proxy.sim.errors import ErrorInfo, Refused
from proxy.sim.generation import Job
from proxy.sim.settings import Settings
from proxy.sim.text import tokenizer
from proxy.sim.text.tokenizer import Turn

Content = str | list[Json] | None
_MEDIA = ("image", "audio", "video")


class Message(msgspec.Struct):
    role: str
    content: Content = None
    reasoning: str | None = None
    tool_calls: list[Json] | None = None

    def turn(self) -> Turn:
        thought = f"<think>{self.reasoning}</think>" if self.reasoning else ""
        text = "\n".join(map(_part_text, self.content)) if isinstance(self.content, list) else self.content
        return Turn(self.role, thought + (text or "") + "\n".join(map(_call_text, self.tool_calls or ())))


Messages = Annotated[list[Message], msgspec.Meta(min_length=1)]


class ConversationParams(Params, kw_only=True):
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json | None = None
    kv_transfer_params: Json | None = None
    return_prompt_text: bool | None = None

    def tool_names(self) -> list[str]:
        return [_name_of(tool) for tool in self.tools or ()]

    def set_effort(self, effort: object) -> None:
        """An effort of "none" turns thinking off, unless the template's own switch is given."""
        if effort == "none":
            self.chat_template_kwargs = {"enable_thinking": False} | (self.chat_template_kwargs or {})


def render_prompt(turns: list[Turn], params: ConversationParams, settings: Settings) -> list[int]:
    if params.continue_final_message and params.add_generation_prompt is not False:
        raise Refused(
            ErrorInfo("Cannot set both `continue_final_message` and `add_generation_prompt` to True.")
        )
    thinking_is_off = (params.chat_template_kwargs or {}).get("enable_thinking") is False
    text = tokenizer.render_chat(
        turns,
        tools=params.tool_names(),
        add_generation_prompt=params.add_generation_prompt is not False,
        continue_final_message=params.continue_final_message,
        thinking=not (thinking_is_off and settings.reasoning_parser),
    )
    return encode_prompt(text, settings, add_bos=params.add_special_tokens)


def conversation_job(
    request_id: str, turns: list[Turn], params: ConversationParams, settings: Settings
) -> Job:
    choice = params.tool_choice
    tools = [] if choice == "none" else params.tool_names()  # The template lists them all the same.
    forced = (
        _name_of(choice) if isinstance(choice, dict) else tools[0] if tools and choice == "required" else None
    )
    # In 0.5 tools are only ever called by name.
    automatic = bool(tools) and not forced and (settings.era > Era.V0_5 or choice == "auto")
    if automatic and not settings.tool_call_parser:
        message = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
        raise Refused(ErrorInfo(message))
    return build_job(
        request_id,
        [_given_prompt(turns, params, settings) or render_prompt(turns, params, settings)],
        params,
        settings,
        in_chat=True,
        calls_tools=automatic,
        forced_tool=forced,
        parallel_calls=params.parallel_tool_calls is not False,
    )


def tool_call_id(era: Era) -> str:
    return f"chatcmpl-tool-{era.random_id()}"


def _given_prompt(turns: list[Turn], params: ConversationParams, settings: Settings) -> list[int] | None:
    """The ids of `kv_transfer_params`, except where vLLM ignores them without a word."""
    given = (params.kv_transfer_params or {}).get("prompt_token_ids")
    has_media = any("<image>" in turn.text for turn in turns)
    takes_ids = settings.era is Era.CURRENT and not settings.ignore_prompt_ids
    if not (given and takes_ids) or params.echo or params.return_prompt_text or has_media:
        return None
    try:
        return msgspec.convert(given, list[int])
    except msgspec.ValidationError:
        raise Refused(ErrorInfo("kv_transfer_params.prompt_token_ids must be a list of integers.")) from None


def _part_text(part: Json) -> str:
    match part:
        case {"image_url": {"url": source}} | {"image_url": source}:
            pass
        case _ if any(medium in str(part.get("type")) for medium in _MEDIA):
            source = part
        case _:
            return str(part.get("text", ""))
    return f"<image>{zlib.crc32(msgspec.json.encode(source))}"


def _call_text(call: Json) -> str:
    """vLLM parses the arguments for the template, so their spacing does not reach the prompt."""
    try:
        arguments = json.loads(call["function"]["arguments"] or "{}")
    except (KeyError, TypeError, ValueError, RecursionError):
        raise Refused(ErrorInfo("The arguments of a tool call must be JSON.")) from None
    return f"<tool_call>\n{json.dumps({'name': _name_of(call), 'arguments': arguments})}\n</tool_call>"


def _name_of(tool: Json) -> str:
    """Chat nests a tool under "function"; the other dialects do not."""
    function: Any = tool.get("function")
    return str((function if isinstance(function, dict) else tool).get("name", "tool"))
