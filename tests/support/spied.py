"""The server in this process, with a model whose reply a test sets and whose requests it can read."""

import json
from contextlib import asynccontextmanager

import httpx

from infercore.server.app import create_app
from infercore_dummy.stateful import END
from tests.support.engines import Stateful


class Spied(Stateful):
    """`prompt` and `params` are those of the last request."""

    def say(self, reply):
        self.engines[0]._script = [*reply.encode(), END]

    def call(self, name, **arguments):
        self.say(f"<tool_call>{json.dumps([{'name': name, 'arguments': arguments}])}</tool_call>")

    async def submit(self, prompts, params):
        generation = await super().submit(prompts, params)
        self.prompt, self.params = bytes(generation.prompts[0]).decode(), params
        return generation

    @property
    def offered(self):
        return [tool["function"]["name"] for tool in self.params.tools]

    async def post(self, path, status=200, **body):
        """Return the reply's JSON, or a stream's events. `headers` are then the reply's."""
        response = await self.http.post(path, content=json.dumps(body))
        assert response.status_code == status, response.text
        self.headers = response.headers
        if response.headers["content-type"] != "text/event-stream":
            return response.json()
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


@asynccontextmanager
async def spied(max_context=None, **settings):
    async with Spied(reply="Fine.", max_context=max_context) as llm:
        transport = httpx.ASGITransport(create_app(llm, **settings))
        async with httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1") as llm.http:
            yield llm
