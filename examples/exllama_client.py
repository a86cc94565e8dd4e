"""python examples/exllama_client.py [PORT]"""

import json
import sys

from websockets.sync.client import connect

port = sys.argv[1] if sys.argv[1:] else 8080
with connect(f"ws://127.0.0.1:{port}") as socket:
    request = {"action": "stream", "request_id": 1, "maxNew": 20, "temp": 0}
    socket.send(json.dumps({**request, "text": "The capital of France is"}))
    while not (so_far := json.loads(socket.recv())["response"]).endswith("</s>"):
        print(so_far)
