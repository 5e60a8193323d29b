"""One chat, written as each API, log and data set writes it."""

import json
from dataclasses import dataclass

SCHEMA = {"type": "object", "properties": {"item": {"type": "string"}}}
FUNCTION = {"name": "stock", "description": "Counts an item.", "parameters": SCHEMA}
CALL_ID = "call00001"


@dataclass(frozen=True)
class Chat:
    """A question, perhaps a call with its result, and an answer, perhaps with reasoning."""

    system: str
    question: str
    item: str | None
    result: str
    reasoning: str | None
    answer: str

    def when_calling(self, *items):
        return list(items) if self.item else []

    def when_reasoning(self, *items):
        return list(items) if self.reasoning else []


def openai(chat, reasoning_key="reasoning_content", content=lambda text: text):
    call = {"name": "stock", "arguments": json.dumps({"item": chat.item})}
    messages = [
        {"role": "system", "content": content(chat.system)},
        {"role": "user", "content": content(chat.question)},
        *chat.when_calling(
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [{"id": CALL_ID, "type": "function", "function": call}],
            },
            {"role": "tool", "tool_call_id": CALL_ID, "content": content(chat.result)},
        ),
    ]
    answer = {"role": "assistant", "content": content(chat.answer), reasoning_key: chat.reasoning, "refusal": None}
    request = {"messages": messages, "tools": chat.when_calling({"type": "function", "function": FUNCTION})}
    choices = [{"index": 0, "message": answer, "finish_reason": "stop"}]
    return request, answer, {"object": "chat.completion", "choices": choices, "usage": {"total_tokens": 9}}


def responses(chat):
    arguments = json.dumps({"item": chat.item})
    asked = [
        {"role": "user", "content": [{"type": "input_text", "text": chat.question}]},
        *chat.when_calling(
            {"type": "function_call", "id": "fc_1", "call_id": CALL_ID, "name": "stock", "arguments": arguments},
            {"type": "function_call_output", "call_id": CALL_ID, "output": chat.result},
        ),
    ]
    output = [
        *chat.when_reasoning(
            {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": chat.reasoning}]}
        ),
        {
            "type": "message",
            "role": "assistant",
            "content": [{"type": "output_text", "text": chat.answer, "annotations": []}],
        },
    ]
    tools = chat.when_calling({"type": "function", **FUNCTION})
    request = {
        "model": "m",
        "instructions": chat.system,
        "input": asked,
        "tools": tools,
        "reasoning": {"effort": "low"},
    }
    return request, {"object": "response", "status": "completed", "output": output}


def anthropic(chat):
    messages = [
        {"role": "user", "content": chat.question},
        *chat.when_calling(
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": CALL_ID, "name": "stock", "input": {"item": chat.item}}],
            },
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": CALL_ID, "content": chat.result}]},
        ),
    ]
    thinking = chat.when_reasoning({"type": "thinking", "thinking": chat.reasoning, "signature": "x"})
    answer = {"role": "assistant", "content": [*thinking, {"type": "text", "text": chat.answer}]}
    request = {
        "system": [{"type": "text", "text": chat.system, "cache_control": {"type": "ephemeral"}}],
        "messages": messages,
        "tools": chat.when_calling({"name": "stock", "description": FUNCTION["description"], "input_schema": SCHEMA}),
    }
    return request, answer, answer | {"type": "message", "stop_reason": "end_turn"}


def gemini(chat):
    contents = [
        {"role": "user", "parts": [{"text": chat.question}]},
        *chat.when_calling(
            {
                "role": "model",
                "parts": [{"functionCall": {"id": CALL_ID, "name": "stock", "args": {"item": chat.item}}}],
            },
            {"role": "user", "parts": [{"functionResponse": {"id": CALL_ID, "response": json.loads(chat.result)}}]},
        ),
    ]
    thought = chat.when_reasoning({"text": chat.reasoning, "thought": True})
    answer = {"role": "model", "parts": [*thought, {"text": chat.answer, "inline_data": None}]}
    declared = FUNCTION | {"parameters": {"type": "OBJECT", "properties": {"item": {"type": "STRING"}}}}
    request = {
        "systemInstruction": {"parts": [{"text": chat.system}]},
        "contents": contents,
        "tools": chat.when_calling({"functionDeclarations": [declared]}),
    }
    return request, answer, {"candidates": [{"content": answer, "finishReason": "STOP"}], "usageMetadata": {}}


def bedrock(chat):
    result = {"toolUseId": CALL_ID, "content": [{"json": json.loads(chat.result)}]}
    messages = [
        {"role": "user", "content": [{"text": chat.question}]},
        *chat.when_calling(
            {
                "role": "assistant",
                "content": [{"toolUse": {"toolUseId": CALL_ID, "name": "stock", "input": {"item": chat.item}}}],
            },
            {"role": "user", "content": [{"toolResult": result}]},
        ),
    ]
    thought = chat.when_reasoning({"reasoningContent": {"reasoningText": {"text": chat.reasoning}}})
    answer = {"role": "assistant", "content": [*thought, {"text": chat.answer}]}
    spec = {"name": "stock", "description": FUNCTION["description"], "inputSchema": {"json": SCHEMA}}
    request = {
        "system": [{"text": chat.system}, {"cachePoint": {"type": "default"}}],
        "messages": messages,
        "toolConfig": {"tools": chat.when_calling({"toolSpec": spec})},
    }
    return request, answer, {"output": {"message": answer}, "stopReason": "end_turn"}


def langchain(chat):
    call = {"name": "stock", "args": {"item": chat.item}, "id": CALL_ID, "type": "tool_call"}
    messages = [
        {"type": "system", "content": chat.system},
        {"lc": 1, "type": "constructor", "kwargs": {"type": "human", "content": chat.question}},
        *chat.when_calling(
            {"type": "ai", "content": "", "tool_calls": [call]},
            {"type": "tool", "content": chat.result, "tool_call_id": CALL_ID},
        ),
    ]
    answer = {"type": "ai", "content": chat.answer, "additional_kwargs": {"reasoning_content": chat.reasoning}}
    request = {"messages": [messages], "tools": chat.when_calling(FUNCTION)}
    return request, {"generations": [[{"text": chat.answer, "message": answer}]]}


def datasets(chat):
    """Yields rows in which every answer is trained."""
    parts = openai(chat, "thinking", lambda text: [{"type": "text", "text": text}])
    for request, answer, _ in (
        openai(chat),
        openai(chat, "reasoning"),
        parts,
        anthropic(chat),
        gemini(chat),
        bedrock(chat),
    ):
        key = "contents" if "contents" in request else "messages"
        yield request | {key: [*request[key], answer]}
    request, answer, response = openai(chat)
    yield request | {"response": chat.answer, "reasoning": chat.reasoning}
    yield request | response


def logs(chat):
    """Yields rows in which only the response is."""
    for request, *_, response in (shape(chat) for shape in (openai, responses, anthropic, gemini, bedrock, langchain)):
        yield {"request": request, "response": response}
        yield {"modelInput": request, "modelOutput": response, "recordId": "1"}
    request, answer, response = openai(chat)
    yield {"input": request, "output": answer, "type": "GENERATION", "traceId": "t"}
    yield {"input": request["messages"], "output": [answer], "tools": request["tools"]}
    yield {"input": request["messages"] + [{"role": "tool", "content": t} for t in request["tools"]], "output": answer}
    yield {"custom_id": "1", "body": request, "response": {"status_code": 200, "body": response}, "error": None}
    yield {"inputs": request, "outputs": {"messages": [*request["messages"], answer]}}
    yield {key: value for part in responses(chat) for key, value in part.items()}
    request, _, response = bedrock(chat)
    yield {"input": {"inputBodyJson": request}, "output": {"outputBodyJson": response, "outputTokenCount": 9}}
