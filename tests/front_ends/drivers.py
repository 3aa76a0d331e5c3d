"""Each front end as a function `(journal, run_id, goal, tools, policies, **options)`.

It gives the model at the SDKs' base URLs the goal and the tools, which are plain functions, and
returns the model's last words. If the run must wait for someone, it raises `Paused`.
"""

import asyncio
import os
from dataclasses import replace

import anthropic
import openai

from agent_journal.adapters.gateway import DurableProxy, DurableRecorder, GatewayOptions
from agent_journal.adapters.recording import upstreams_of
from agent_journal.producer import Agent, Paused, ToolFailed, tool
from agent_journal.producer.journal import services_of, store_of
from agent_journal.producer.ownership.starting import first_event
from agent_journal.producer.tools.policy import policy_for
from support import MODEL

from . import clients

OPENAI_MODEL = "gpt-5"


def declared(tools, policies):
    return {each.__name__: tool(each, policy=policy_for(policies, each.__name__)) for each in tools}


def agent(journal, run_id, goal, tools, policies):
    state = Agent(MODEL, list(declared(tools, policies).values())).run(journal, run_id, goal)
    if state.status != "finished":
        raise Paused(state.detail, state.reason)
    return state.result


def open_run(journal, run_id, goal, tools, policies):
    tools, messages = declared(tools, policies), [{"role": "user", "content": goal}]

    def result_of(use):
        try:
            return _result(use, run.call(use.id, tools[use.name], use.input))
        except ToolFailed as failure:
            return _result(use, failure.value)
        except Paused as pause:  # the turn's other calls may still ask their questions
            return pause

    def ask():
        return client.messages.create(**_ask(messages))

    with anthropic.Anthropic() as client, journal.open_run(run_id, goal) as run:
        while True:
            reply = run.turn(f"turn-{len(messages)}", ask)
            if not (uses := [block for block in reply.content if block.type == "tool_use"]):
                return reply.content[0].text
            messages += _exchange(reply, list(map(result_of, uses)))


async def _async_open_run(journal, run_id, goal, tools, policies):
    tools, messages = declared(tools, policies), [{"role": "user", "content": goal}]

    async def result_of(use):
        try:
            return _result(use, await run.call(use.id, tools[use.name], use.input))
        except ToolFailed as failure:
            return _result(use, failure.value)

    async def ask():
        return await client.messages.create(**_ask(messages))

    async with anthropic.AsyncAnthropic() as client, journal.open_run(run_id, goal) as run:
        while True:
            reply = await run.turn(f"turn-{len(messages)}", ask)
            if not (uses := [block for block in reply.content if block.type == "tool_use"]):
                return reply.content[0].text
            results = await asyncio.gather(*map(result_of, uses), return_exceptions=True)
            messages += _exchange(reply, results)


def async_open_run(*args):
    return asyncio.run(_async_open_run(*args))


def _ask(messages):
    return {"model": MODEL, "max_tokens": 100, "messages": messages}


def _result(use, value):
    return {"type": "tool_result", "tool_use_id": use.id, "content": str(value)}


def _exchange(reply, results):
    for each in results:
        if isinstance(each, BaseException):
            raise each
    content = [block.to_dict() for block in reply.content]
    return [{"role": "assistant", "content": content}, {"role": "user", "content": results}]


# The frameworks are slow to import, so each is imported by the function that needs it. Between
# them they speak all three of the scripted API's formats.


def async_client(sdk):
    """A client that need not be closed.

    An SDK's default client closes itself when it is garbage collected, from whichever thread does
    that. This can stop a worker's event loop from reading the reply to another client's request.
    """
    kind = anthropic.AsyncAnthropic if sdk is anthropic else openai.AsyncOpenAI
    return kind(http_client=sdk.DefaultAsyncHttpxClient())


def pydantic_ai_agent(tools, policies, **options):
    from pydantic_ai import Agent as PydanticAgent
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    from agent_journal.adapters.pydantic_ai import JournalDurability

    provider = AnthropicProvider(anthropic_client=async_client(anthropic))
    options = {"model": AnthropicModel(MODEL, provider=provider), "name": "support"} | options
    return PydanticAgent(tools=tools, capabilities=[JournalDurability(policies)], **options)


def openai_agent(tools, **options):
    import agents

    agents.set_tracing_disabled(True)  # traces would go to OpenAI
    model = agents.OpenAIResponsesModel(OPENAI_MODEL, async_client(openai))
    tools = [agents.function_tool(each) if callable(each) else each for each in tools]
    return agents.Agent(tools=tools, **{"name": "support", "model": model} | options)


def langchain_agent(tools, policies, before=(), after=(), **options):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    from agent_journal.adapters.langchain import JournalMiddleware

    # By default all models share one HTTP client, which outlives an event loop and a fork.
    clients = {
        "http_client": openai.DefaultHttpxClient(),
        "http_async_client": openai.DefaultAsyncHttpxClient(),
    }
    model = ChatOpenAI(model=OPENAI_MODEL, base_url=os.environ["OPENAI_BASE_URL"], **clients)
    middleware = [*before, JournalMiddleware(policies), *after]
    options = {"model": model, "name": "support"} | options
    return create_agent(tools=tools, middleware=middleware, **options)


async def ask_pydantic_ai(goal, tools, policies):
    return (await pydantic_ai_agent(tools, policies).run(goal)).output


async def ask_openai_agents(goal, tools, policies):
    from agent_journal.adapters.openai_agents import JournalRunner

    result = await JournalRunner(policies).run(openai_agent(tools), goal, max_turns=100)
    return result.final_output


async def ask_langchain(goal, tools, policies):
    return (await langchain_agent(tools, policies).ainvoke({"messages": goal}))["messages"][-1].text


PLUGINS = {
    "pydantic_ai": ask_pydantic_ai,
    "openai_agents": ask_openai_agents,
    "langchain": ask_langchain,
}
"""Each plug-in as a coroutine that works in the current run."""


def in_async_run(ask):
    async def drive(journal, run_id, goal, tools, policies):
        async with journal.open_run(run_id, goal):
            return await ask(goal, tools, policies)

    return lambda *args: asyncio.run(drive(*args))


def langchain(journal, run_id, goal, tools, policies):
    with journal.open_run(run_id, goal):
        return langchain_agent(tools, policies).invoke({"messages": goal})["messages"][-1].text


def behind_the_gateway(program):
    """`program(urls, goal, tools)` knows nothing of the journal. This does what `record` does."""

    def drive(journal, run_id, goal, tools, policies):
        if (state := store_of(journal).read(run_id).state).status == "finished":
            return state.result
        # The gateway believes a reconciler's "not done" only after the tool's timeout.
        timed = {
            name: replace(each, timeout=2) for name, each in policies.items() if each.reconcile
        }
        options = GatewayOptions(policies=policies | timed, wait_s=60 if timed else 0)
        services = services_of(journal)
        recorder = DurableRecorder(services, run_id, first_event(services, goal, "agent"), options)
        with recorder, DurableProxy(recorder, upstreams_of(os.environ)) as proxy:
            try:
                words = program(proxy.environment(), goal, tools)
            except (anthropic.APIError, openai.APIError, clients.ClientFailed) as error:
                raise recorder.halt or error from None
            recorder.settle(0)
        return words

    return drive


def plain_loop(urls, goal, tools):
    functions = {each.__name__: each for each in tools}
    offered = [{"name": name, "input_schema": {"type": "object"}} for name in functions]
    messages = [{"role": "user", "content": goal}]
    with anthropic.Anthropic(base_url=urls["ANTHROPIC_BASE_URL"]) as client:
        while True:
            reply = client.messages.create(**_ask(messages), tools=offered)
            if not (uses := [block for block in reply.content if block.type == "tool_use"]):
                return reply.content[0].text
            messages += _exchange(reply, [_result(u, functions[u.name](**u.input)) for u in uses])


def plain_openai_agent(urls, goal, tools):
    import agents

    async def stream():
        async with openai.AsyncOpenAI(base_url=urls["OPENAI_BASE_URL"]) as client:
            model = agents.OpenAIResponsesModel(OPENAI_MODEL, client)
            result = agents.Runner.run_streamed(openai_agent(tools, model=model), goal)
            async for _event in result.stream_events():
                pass
            return result.final_output

    return asyncio.run(stream())


FRONT_ENDS = {
    "agent": agent,
    "open_run": open_run,
    "async_open_run": async_open_run,
    "pydantic_ai": in_async_run(ask_pydantic_ai),
    "openai_agents": in_async_run(ask_openai_agents),
    "langchain": langchain,
    "gateway": behind_the_gateway(plain_loop),
    "gateway_openai_agents": behind_the_gateway(plain_openai_agent),
}
# Each of their many starts takes seconds.
if os.environ.get("AGENT_JOURNAL_TEST_CLIENTS"):
    FRONT_ENDS |= {
        f"gateway_{each.__name__}": behind_the_gateway(each)
        for each in (clients.vercel_ai, clients.claude_code, clients.codex)
    }
