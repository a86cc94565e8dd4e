"""Embed, rerank and answer, with retrieval.yaml: python examples/retrieval_client.py [PORT]"""

import sys

import numpy as np
import requests
from openai import OpenAI

QUESTION = "When does the library close on Saturdays?"
NOTES = [
    "The canteen serves lunch from noon until two.",
    "On weekdays the library closes at eight in the evening.",
    "Bicycles may be left in the yard behind the library.",
    "On Saturdays the library closes at four in the afternoon.",
    "The swimming pool is closed on Saturdays.",
    "Lost keys can be fetched from the porter.",
]

port = sys.argv[1] if sys.argv[1:] else 8000
url = f"http://127.0.0.1:{port}/v1"
client = OpenAI(base_url=url, api_key="unused")

# Vectors find candidates cheaply, since those of the notes can be kept.
embeddings = client.embeddings.create(model="minilm", input=[QUESTION, *NOTES])
question, *notes = np.array([item.embedding for item in embeddings.data])
candidates = [NOTES[index] for index in np.argsort(-np.dot(notes, question))[:3]]

# A reranker reads the question with each candidate, and so judges better.
body = {"model": "ms-marco", "query": QUESTION, "documents": candidates, "top_n": 1}
[best] = requests.post(f"{url}/rerank", json=body, timeout=60).json()["results"]
note = best["document"]["text"]
print("Note:", note)

print("Answer: ", end="")
for chunk in client.chat.completions.create(
    model="smollm2",
    messages=[{"role": "user", "content": f"{note}\n\n{QUESTION}"}],
    temperature=0,
    max_tokens=40,
    stream=True,
):
    print(chunk.choices[0].delta.content or "", end="", flush=True)
print()
