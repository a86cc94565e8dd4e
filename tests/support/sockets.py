import json


def textgen(socket, prompt):
    """The answer's text, and its error."""
    socket.send(json.dumps(prompt) if isinstance(prompt, dict) else prompt)
    texts = []
    while True:
        frame = json.loads(socket.recv(120))
        assert frame["message_num"] == len(texts)
        if frame["event"] == "stream_end":
            return "".join(texts), frame.get("error")
        texts.append(frame["text"])


def exllama(socket, action, **fields):
    """The replies, without the two fields that each must repeat."""
    socket.send(json.dumps({"action": action, "request_id": [7], **fields}))
    replies = []
    while True:
        reply = json.loads(socket.recv(120))
        assert (reply.pop("action"), reply.pop("request_id")) == (action, [7])
        replies.append(reply)
        if action != "other" or reply["response"].endswith("</s>"):
            return replies
