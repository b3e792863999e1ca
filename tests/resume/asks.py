"""Request bodies for the simulated model."""

USAGE = {"stream_options": {"include_usage": True}}
RUNNING_USAGE = {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}
SAMPLED = {"temperature": 1}
SECRET = "The password is swordfish."
PARSERS = ("--tool-call-parser", "hermes", "--reasoning-parser", "qwen3")
TOOLS = [{"type": "function", "function": {"name": name, "parameters": {}}} for name in ("weather", "clock")]
PICTURE = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": "data:,x"}}]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "sky": {"type": "string"}}}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "sky", "schema": SCHEMA}}}
ONLY_REPLAY = {"kv_transfer_params": {"do_remote_prefill": False}}


def chat(question="Tell me of the sea.", **fields):
    messages = [{"role": "system", "content": SECRET}, {"role": "user", "content": question}]
    return {"model": "simulated", "messages": messages, "temperature": 0, "max_tokens": 40} | fields


def completion(**fields):
    return {"model": "simulated", "prompt": "Once upon a time", "temperature": 0, "max_tokens": 40} | fields


def message(question="Tell me of the sea.", **fields):
    messages = [{"role": "user", "content": question}]
    return {"model": "simulated", "system": SECRET, "messages": messages, "max_tokens": 200} | fields


def response(question="Tell me of the sea.", **fields):
    return {"model": "simulated", "instructions": SECRET, "input": question} | fields


def without(body, name):
    return {key: value for key, value in body.items() if key != name}
