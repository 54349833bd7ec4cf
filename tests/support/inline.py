"""Tool loops on the real SDKs that carry out their calls inline, so that no function is the tool.

Each takes the stand-in's address, and a dictionary from which it reads each tool's result. It
appends the arguments of the calls that it carries out to `ran`.
"""

import json

ran = []

TOOLS = ("read_terms", "pay_back")
"""No other test marks a function with one of these names, which would then count as the tool."""
OBJECT = {"type": "object", "properties": {"order": {"type": "integer"}}}
ASK = {"role": "user", "content": "Refund order 7 if the policy allows it."}


def chat(url, results, stream):
    import openai

    client, messages = openai.OpenAI(base_url=url, api_key="k").chat.completions, [ASK]
    tools = [{"type": "function", "function": {"name": n, "parameters": OBJECT}} for n in TOOLS]
    while True:
        if stream:
            with client.stream(model="m", messages=messages, tools=tools) as events:
                said = events.get_final_completion().choices[0].message
        else:
            said = client.create(model="m", messages=messages, tools=tools).choices[0].message
        if not said.tool_calls:
            return said.content
        messages.append(said.model_dump(exclude_none=True))
        for call in said.tool_calls:
            ran.append((call.function.name, json.loads(call.function.arguments)))
            result = results[call.function.name]
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def responses(url, results, stream):
    import openai

    client, items = openai.OpenAI(base_url=url, api_key="k").responses, [ASK]
    tools = [{"type": "function", "name": name, "parameters": OBJECT} for name in TOOLS]
    while True:
        if stream:
            with client.stream(model="m", input=items, tools=tools) as events:
                said = events.get_final_response()
        else:
            said = client.create(model="m", input=items, tools=tools)
        calls = [item for item in said.output if item.type == "function_call"]
        if not calls:
            return said.output_text
        items += [item.model_dump(exclude_none=True, warnings=False) for item in said.output]
        for call in calls:
            ran.append((call.name, json.loads(call.arguments)))
            result = results[call.name]
            items.append(
                {"type": "function_call_output", "call_id": call.call_id, "output": result}
            )


def claude(url, results, stream):
    import anthropic

    client, messages = anthropic.Anthropic(base_url=url, api_key="k").messages, [ASK]
    tools = [{"name": name, "input_schema": OBJECT} for name in TOOLS]
    while True:
        if stream:
            with client.stream(model="m", max_tokens=99, messages=messages, tools=tools) as events:
                said = events.get_final_message()
        else:
            said = client.create(model="m", max_tokens=99, messages=messages, tools=tools)
        calls = [block for block in said.content if block.type == "tool_use"]
        if not calls:
            return said.content[0].text
        blocks = []
        for call in calls:
            ran.append((call.name, call.input))
            result = results[call.name]
            blocks.append({"type": "tool_result", "tool_use_id": call.id, "content": result})
        messages.append({"role": "assistant", "content": said.content})
        messages.append({"role": "user", "content": blocks})


def gemini(url, results, stream):
    from google import genai

    client = genai.Client(api_key="k", http_options={"base_url": url})
    declared = [{"name": name, "parameters_json_schema": OBJECT} for name in TOOLS]
    config = {"tools": [{"function_declarations": declared}]}
    contents = [{"role": "user", "parts": [{"text": ASK["content"]}]}]
    while True:
        asked = {"model": "m", "contents": contents, "config": config}
        if stream:
            [said] = client.models.generate_content_stream(**asked)
        else:
            said = client.models.generate_content(**asked)
        if not said.function_calls:
            return said.text
        parts = []
        for call in said.function_calls:
            ran.append((call.name, call.args))
            response = json.loads(results[call.name])
            parts.append({"function_response": {"name": call.name, "response": response}})
        contents += [said.candidates[0].content, {"role": "user", "parts": parts}]


LOOPS = (chat, responses, claude, gemini)
RESULTS = {"read_terms": '{"refunds": true}', "pay_back": '{"paid": 20}'}


def refunds_if_allowed(prompt):
    """The stand-in model's decisions. Its last words repeat all that it was told."""
    told = [message.text for message in prompt.messages if message.role == "tool"]
    if not told:
        return {"tool_calls": [{"name": "read_terms", "arguments": {}}]}
    if len(told) == 1 and "false" not in told[0]:
        return {"tool_calls": [{"name": "pay_back", "arguments": {"order": 7}}]}
    return " ".join(told)
