"""Tool loops through each API's official client. SmolLM2 was not trained to call tools, so the first turn requires a call."""

import json
from typing import Any

import anthropic
import openai
import pydantic
from serving import SMOLLM2

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
RESULT = "It is snowing."
CITIES = ["Paris", "Rome"]
SCHEMA = {"type": "object", "properties": {"city": {"enum": CITIES}}, "required": ["city"]}
City = pydantic.create_model("City", name=(str, pydantic.Field(max_length=12)), in_europe=(bool, ...))


def check_call(name: str, arguments: Any) -> None:
    assert name == "weather" and arguments in [{"city": city} for city in CITIES], (name, arguments)


def check_chat(client: Any) -> None:
    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}]
    shared = {"model": SMOLLM2, "temperature": 0, "tools": tools, "parallel_tool_calls": False}
    first = client.chat.completions.create(**shared, messages=[QUESTION], tool_choice="required")
    with client.chat.completions.stream(**shared, messages=[QUESTION], tool_choice="required") as stream:
        streamed = stream.get_final_completion()
    for [choice] in (first.choices, streamed.choices):
        [call] = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls" and not choice.message.content, choice
        check_call(call.function.name, json.loads(call.function.arguments))
        messages = [QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
        second = client.chat.completions.create(**shared, messages=messages, max_tokens=4)
        assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens - 16, second.usage


def check_responses(client: Any) -> None:
    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}]
    shared = {"model": SMOLLM2, "temperature": 0, "tools": tools, "parallel_tool_calls": False}
    first = client.responses.create(**shared, input=[QUESTION], tool_choice="required")
    with client.responses.stream(**shared, input=[QUESTION], tool_choice={"type": "function", "name": "weather"}) as stream:
        streamed = stream.get_final_response()
    for [call] in (first.output, streamed.output):
        check_call(call.name, json.loads(call.arguments))
        items = [QUESTION, call, {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}]
        with client.responses.stream(**shared, input=items, tool_choice="none", max_output_tokens=4) as stream:
            events = list(stream)
        text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
        assert text and text == events[-1].response.output_text, events
    parsed = client.responses.parse(model=SMOLLM2, input="Name a city.", temperature=0, text_format=City)
    assert isinstance(parsed.output_parsed, City), parsed
    assert client.responses.create(
        model=SMOLLM2, input=[QUESTION, *parsed.output, QUESTION], max_output_tokens=1
    ).usage.output_tokens


def check_messages(client: Any) -> None:
    shared = {"model": SMOLLM2, "system": "Be brief.", "tools": [{"name": "weather", "input_schema": SCHEMA}]}
    required = {"messages": [QUESTION], "max_tokens": 99, "tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    first = client.messages.create(**shared, **required)
    with client.messages.stream(**shared, **required) as stream:
        streamed = stream.get_final_message()
    for message in (first, streamed):
        [call] = message.content
        assert message.stop_reason == "tool_use", message
        check_call(call.name, call.input)
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
        messages = [QUESTION, {"role": "assistant", "content": message.content}, result]
        usage = client.messages.create(**shared, messages=messages, max_tokens=4).usage
        counted = client.messages.count_tokens(**shared, messages=messages).input_tokens
        assert usage.cache_read_input_tokens and usage.cache_read_input_tokens + usage.input_tokens == counted, usage
    assert [model.id for model in client.models.list()] == [client.models.retrieve(SMOLLM2).id] == [SMOLLM2]


def check_agents(client: openai.OpenAI, url: str, key: str) -> None:
    check_chat(client)
    check_responses(client)
    with anthropic.Anthropic(base_url=url, api_key=key, max_retries=0, _strict_response_validation=True) as other:
        check_messages(other)
