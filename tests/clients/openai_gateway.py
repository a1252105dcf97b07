"""Drives a gateway with the official client, at OPENAI_BASE_URL with OPENAI_API_KEY.

Behind it is the scripted forecaster of tests/gateway/scripts.rs. Every reply is validated against the client's types.
"""

import json
import unittest
from typing import Any

import openai
import pydantic
from openai.types.responses import FunctionToolParam

FORECASTS = {"北京": "sunny", "Oslo": "wet"}
SCHEMA: dict[str, object] = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER: FunctionToolParam = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}


class Place(pydantic.BaseModel):
    city: str


def get_forecast(arguments: str) -> str:
    return FORECASTS[json.loads(arguments)["city"]]


class Gateway(unittest.TestCase):
    def setUp(self) -> None:
        self.client = openai.OpenAI(max_retries=0, _strict_response_validation=True)
        self.addCleanup(self.client.close)

    def test_the_model_has_its_configured_name(self) -> None:
        self.assertEqual([model.id for model in self.client.models.list()], ["mother"])
        response = self.client.chat.completions.create(model="any", messages=[{"role": "user", "content": "hi"}])
        self.assertEqual((response.model, response.choices[0].message.content), ("mother", "你好, world"))

    def test_chat_streamed_tool_call_round_trip(self) -> None:
        messages: list[Any] = [{"role": "user", "content": "Weather?"}]
        tools: list[Any] = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
        with self.client.chat.completions.stream(model="mother", messages=messages, tools=tools) as stream:
            choice = stream.get_final_completion().choices[0]
        self.assertEqual(choice.finish_reason, "tool_calls")
        messages.append(choice.message)
        for call in choice.message.tool_calls or []:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": get_forecast(call.function.arguments)})
        response = self.client.chat.completions.create(model="mother", messages=messages, tools=tools)
        self.assertEqual(response.choices[0].message.content, "It is sunny and wet.")

    def test_responses_tool_call_round_trip(self) -> None:
        with self.client.responses.stream(model="mother", input="Weather?", tools=[WEATHER]) as stream:
            deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
            streamed = stream.get_final_response()
        self.assertEqual(deltas, ["Let", " me", " lo", "ok."])

        for first in streamed, self.client.responses.create(model="mother", input="Weather?", tools=[WEATHER]):
            self.assertEqual([item.type for item in first.output], ["reasoning", "message"] + ["function_call"] * 2)
            assert first.usage
            self.assertEqual((first.usage.input_tokens, first.usage.output_tokens), (30, 9))
            items: list[Any] = [{"role": "user", "content": "Weather?"}, *first.output]
            for call in first.output:
                if call.type == "function_call":
                    items.append(
                        {
                            "type": "function_call_output",
                            "call_id": call.call_id,
                            "output": get_forecast(call.arguments),
                        }
                    )
            second = self.client.responses.create(model="mother", input=items, tools=[WEATHER])
            self.assertEqual((second.status, second.output_text), ("completed", "It is sunny and wet."))

    def test_responses_parses_into_a_type(self) -> None:
        response = self.client.responses.parse(model="mother", input="Where?", text_format=Place)
        self.assertEqual(response.output_parsed, Place(city="Oslo"))

    def test_response_is_incomplete_at_max_output_tokens(self) -> None:
        response = self.client.responses.create(model="mother", input="ramble", max_output_tokens=16)
        assert response.incomplete_details
        self.assertEqual((response.status, response.incomplete_details.reason), ("incomplete", "max_output_tokens"))

    def test_errors_raise_sdk_exceptions(self) -> None:
        with self.assertRaises(openai.BadRequestError) as raised:
            self.client.responses.create(model="mother", input="overflow", stream=True)
        self.assertEqual(raised.exception.code, "context_length_exceeded")
        with self.assertRaises(openai.AuthenticationError):
            self.client.with_options(api_key="wrong").responses.create(model="mother", input="hi")

        responses = self.client.responses.create(model="mother", input="die", stream=True)
        chunks = self.client.chat.completions.create(
            model="mother", messages=[{"role": "user", "content": "die"}], stream=True
        )
        for stream in responses, chunks:
            with self.assertRaises(openai.APIError) as stream_error:
                list(stream)
            self.assertIs(type(stream_error.exception), openai.APIError)


if __name__ == "__main__":
    unittest.main()
