"""Drives a server of SmolLM2-135M-Instruct with the official client, at OPENAI_BASE_URL with OPENAI_API_KEY.

The server must have a key and a context of 512 tokens. Every reply is validated against the client's own types.
"""

import unittest

import openai
from openai.types.chat import ChatCompletionMessageParam

QUESTION: list[ChatCompletionMessageParam] = [{"role": "user", "content": "What is the capital of France?"}]


class OfficialClient(unittest.TestCase):
    def setUp(self) -> None:
        self.client = openai.OpenAI(max_retries=0, _strict_response_validation=True)
        self.addCleanup(self.client.close)
        self.model = self.client.models.list().data[0].id

    def test_chat_completion_is_correct_and_matches_stream(self) -> None:
        response = self.client.chat.completions.create(
            model=self.model, messages=QUESTION, temperature=0, max_completion_tokens=200
        )
        choice = response.choices[0]
        self.assertIn("Paris", choice.message.content or "")
        self.assertEqual(choice.finish_reason, "stop")

        with self.client.chat.completions.stream(
            model=self.model, messages=QUESTION, temperature=0, stream_options={"include_usage": True}
        ) as stream:
            deltas = [event.delta for event in stream if event.type == "content.delta"]
            streamed = stream.get_final_completion()
        self.assertGreater(len(deltas), 3)
        self.assertEqual("".join(deltas), choice.message.content)
        assert streamed.usage and response.usage
        self.assertEqual(streamed.usage.total_tokens, response.usage.total_tokens)

    def test_chat_logprob_tokens_match_content(self) -> None:
        chunks = self.client.chat.completions.create(
            model=self.model, messages=QUESTION, temperature=0, max_tokens=4, logprobs=True, top_logprobs=3, stream=True
        )
        choices = [chunk.choices[0] for chunk in chunks]
        tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content or []]
        text = "".join(choice.delta.content or "" for choice in choices)
        self.assertEqual(b"".join(bytes(token.bytes or []) for token in tokens).decode(), text)
        self.assertEqual([len(token.top_logprobs) for token in tokens], [3] * 4)
        self.assertTrue(all(token.top_logprobs[0].logprob == token.logprob for token in tokens))

    def test_a_completion_stops_before_its_stop_string_streamed_or_not(self) -> None:
        prompt = "1, 2, 3, 4,"
        response = self.client.completions.create(
            model=self.model, prompt=prompt, temperature=0, stop=", 7", logprobs=2
        )
        self.assertEqual((response.choices[0].text, response.choices[0].finish_reason), (" 5, 6", "stop"))

        # The client's type has no null `finish_reason`, though every unfinished chunk has one.
        with openai.OpenAI(max_retries=0) as lenient:
            chunks = lenient.completions.create(model=self.model, prompt=prompt, temperature=0, stop=", 7", stream=True)
            self.assertEqual("".join(chunk.choices[0].text for chunk in chunks), " 5, 6")

    def test_errors_raise_sdk_exceptions(self) -> None:
        with self.assertRaises(openai.BadRequestError) as raised:
            self.client.chat.completions.create(
                model=self.model, messages=[{"role": "user", "content": "word " * 600}], stream=True
            )
        self.assertEqual((raised.exception.code, raised.exception.param), ("context_length_exceeded", "messages"))
        with self.assertRaises(openai.AuthenticationError):
            self.client.with_options(api_key="wrong").models.list()


if __name__ == "__main__":
    unittest.main()
