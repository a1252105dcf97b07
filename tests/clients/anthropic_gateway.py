"""Drives a gateway with Anthropic's client, at ANTHROPIC_BASE_URL with ANTHROPIC_API_KEY.

Behind it is the scripted forecaster of tests/gateway/scripts.rs. Every reply is validated against the client's types.
"""

import unittest

import anthropic
from anthropic.types import Message, MessageParam, ToolParam, ToolResultBlockParam

FORECASTS = {"北京": "sunny", "Oslo": "wet"}
WEATHER: ToolParam = {"name": "weather", "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}}}


class Gateway(unittest.TestCase):
    def setUp(self) -> None:
        self.client = anthropic.Anthropic(max_retries=0, _strict_response_validation=True)
        self.addCleanup(self.client.close)

    def create_streamed_and_unary(self, messages: list[MessageParam], tools: list[ToolParam]) -> list[Message]:
        with self.client.messages.stream(
            model="any", max_tokens=99, messages=messages, tools=tools, stop_sequences=[" 3"]
        ) as stream:
            streamed = stream.get_final_message()
        unary = self.client.messages.create(
            model="any", max_tokens=99, messages=messages, tools=tools, stop_sequences=[" 3"]
        )
        return [streamed, unary]

    def test_reports_each_stop_reason(self) -> None:
        for question, text, reason, stop in [
            ("hi", "你好, world", "end_turn", None),
            ("ramble", "And then", "max_tokens", None),
            ("count", "1 2", "stop_sequence", " 3"),
        ]:
            for response in self.create_streamed_and_unary([{"role": "user", "content": question}], []):
                self.assertEqual([block.text for block in response.content if block.type == "text"], [text])
                self.assertEqual(
                    (response.model, response.stop_reason, response.stop_sequence), ("mother", reason, stop)
                )
                usage = response.usage
                self.assertEqual((usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens), (14, 16, 9))

    def test_tool_call_round_trip(self) -> None:
        question: MessageParam = {"role": "user", "content": "Weather?"}
        for first in self.create_streamed_and_unary([question], [WEATHER]):
            self.assertEqual([block.type for block in first.content], ["thinking", "text", "tool_use", "tool_use"])
            self.assertEqual([block.thinking for block in first.content if block.type == "thinking"], ["Two cities."])
            self.assertEqual(first.stop_reason, "tool_use")
            results: list[ToolResultBlockParam] = [
                {"type": "tool_result", "tool_use_id": block.id, "content": FORECASTS[str(block.input["city"])]}
                for block in first.content
                if block.type == "tool_use"
            ]
            history: list[MessageParam] = [
                question,
                {"role": "assistant", "content": first.content},
                {"role": "user", "content": results},
            ]
            for second in self.create_streamed_and_unary(history, [WEATHER]):
                texts = [block.text for block in second.content if block.type == "text"]
                self.assertEqual(texts, ["It is sunny and wet."])

    def test_errors_raise_sdk_exceptions(self) -> None:
        with self.assertRaisesRegex(anthropic.BadRequestError, "prompt is too long"):
            self.create_streamed_and_unary([{"role": "user", "content": "overflow"}], [])
        with self.assertRaisesRegex(anthropic.APIStatusError, "api_error"):
            self.create_streamed_and_unary([{"role": "user", "content": "die"}], [])
        with self.assertRaises(anthropic.AuthenticationError):
            self.client.with_options(api_key="wrong").messages.create(model="any", max_tokens=1, messages=[])


if __name__ == "__main__":
    unittest.main()
