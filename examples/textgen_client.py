"""python examples/textgen_client.py [PORT]"""

import json
import sys

from websockets.sync.client import connect

port = sys.argv[1] if sys.argv[1:] else 5005
with connect(f"ws://127.0.0.1:{port}/api/v1/stream") as socket:
    prompt = {"prompt": "The capital of France is", "max_new_tokens": 20, "do_sample": False}
    socket.send(json.dumps(prompt))
    while (frame := json.loads(socket.recv()))["event"] == "text_stream":
        print(frame["text"], end="", flush=True)
    print(frame.get("error", ""))
